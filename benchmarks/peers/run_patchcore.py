"""Score images with anomalib's PatchCore (WideResNet-50, 256 pixels, 1% coreset), and print the result as JSON.

Usage: python run_patchcore.py IMAGES [GOOD_IMAGES]

Without GOOD_IMAGES, the memory bank is random and has the size that 213 images give, so the speed is the same.
"""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

_BATCH_SIZE = 8
_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
_STANDARD_DEVIATION = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def list_files(directory: str) -> list[Path]:
    return sorted(path for path in Path(directory).rglob("*") if path.is_file())


def read_batches(files: list[Path]) -> Iterator[torch.Tensor]:
    for start in range(0, len(files), _BATCH_SIZE):
        images = [Image.open(file).convert("RGB") for file in files[start : start + _BATCH_SIZE]]
        pixels = np.stack([np.asarray(image.resize((256, 256), Image.Resampling.BILINEAR)) for image in images])
        yield (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - _MEAN) / _STANDARD_DEVIATION


def main(image_directory: str, good_directory: str = "") -> None:
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    torch.set_grad_enabled(False)
    start_time = time.perf_counter()
    model = PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2.racm_in1k").train()
    if good_directory:
        for batch in read_batches(list_files(good_directory)):
            model(batch)
        model.subsample_embedding(0.01)
    else:
        model.memory_bank = torch.randn(2181, 1536)
    model.eval()
    fitting_seconds = time.perf_counter() - start_time

    files = list_files(image_directory)
    rates = []
    for _ in range(3):
        start_time = time.perf_counter()
        scores = torch.cat([model(batch).pred_score for batch in read_batches(files)]).tolist()
        rates.append(len(files) / (time.perf_counter() - start_time))
    result = {
        "fitting_seconds": fitting_seconds,
        "images_per_second": statistics.median(rates),
        "scores": {str(file): scores[index] for index, file in enumerate(files)},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
