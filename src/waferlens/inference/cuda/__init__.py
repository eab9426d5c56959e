"""Inference on a GPU: the exported ONNX graph, interpreted by PyTorch."""
