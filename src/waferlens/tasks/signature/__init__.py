"""Classification of die maps. It reuses the loss, postprocessing and metrics of `classify`."""
