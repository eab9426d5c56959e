import time

import numpy as np

from waferlens.core.concurrency import map_in_threads
from waferlens.inference.engine import CpuEngine


def test_first_call_finishes_before_another_starts(model, monkeypatch):
    engine = CpuEngine(model.model_directory.read_file("network.onnx"), "f32", thread_count=2, stream_count=2)
    events = []
    run_inference = CpuEngine._run_inference

    def record_inference(self, tile):
        events.append("begin")
        time.sleep(0.02)
        outputs = run_inference(self, tile)
        events.append("end")
        return outputs

    monkeypatch.setattr(CpuEngine, "_run_inference", record_inference)
    tiles = [np.zeros((1, 32, 32), np.float32)] * 8
    assert len(list(map_in_threads(engine, tiles, worker_count=4))) == 8
    assert events[:2] == ["begin", "end"]
