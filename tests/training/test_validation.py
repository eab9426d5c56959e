"""Training's validation takes the prediction path of `inspect`."""

import json

import numpy as np
import pytest

import waferlens
from tests.builders.scenes import (
    create_classified_scene,
    create_detection_scene,
    create_masked_scene,
    create_striped_scene,
    write_class_dataset,
    write_mask_dataset,
    write_yolo_dataset,
)
from waferlens.core.settings import ReadSettings
from waferlens.datasets.duplicates import compute_pixel_digest
from waferlens.formats.images import read_image
from waferlens.formats.pages import Page

BLANK_SEED = 1000


def blank_one_image(create_scene):
    """Only the quality gate can keep a blank image from passing."""

    def create(seed):
        pixels, *labels = create_scene(seed)
        return (np.full_like(pixels, 90) if seed == BLANK_SEED else pixels), *labels

    return create


def create_die_map(seed):
    radius = np.hypot(*np.mgrid[-1:1:25j, -1:1:25j])
    is_bad = np.random.default_rng(seed).random(radius.shape) < 0.04 + 0.8 * (radius < 0.4) * (seed % 2)
    return np.array([0, 128, 255], np.uint8)[(radius <= 1) * (1 + is_bad)], ("none", "center")[seed % 2], None


def create_good_scene(seed):
    return create_striped_scene(seed)[0], "good", None


CASES = {
    "detect": ("model", write_yolo_dataset, blank_one_image(create_detection_scene), {}),
    "segment": ("segmenter", write_mask_dataset, blank_one_image(create_masked_scene), {"batch_size": 24}),
    "classify": ("classifier", write_class_dataset, blank_one_image(create_classified_scene), {}),
    "anomaly": (
        "screen",
        write_class_dataset,
        blank_one_image(create_good_scene),
        {"memory_size": 16, "false_call_rate": 0.1},
    ),
    "signature": (
        None,
        write_class_dataset,
        create_die_map,
        {"size": 32, "epochs": 8, "batch_size": 16, "error_rate": 0.3},
    ),
}


@pytest.mark.parametrize("task", CASES)
def test_validation_verdicts_equal_those_of_inspect(task, request, tmp_path):
    parent_name, write_data, create_scene, settings = CASES[task]
    data = write_data(tmp_path / "data", {"train": range(300, 324), "val": range(1000, 1024)}, create_scene)
    if parent_name:  # starting from a trained model gives varied verdicts within a few steps
        settings = settings | {"from_model": request.getfixturevalue(parent_name)}
    if task in ("detect", "segment", "classify"):
        settings = settings | {"learning_rate": 1e-4}
    model = waferlens.train(task, data, tmp_path / "model", progress=False, **{"epochs": 1} | settings)

    validated = json.loads((model.path / "seen.json").read_text())["validation_verdicts"]
    paths = [path for path in data.rglob("*.png") if "val" in path.parts and "masks" not in path.parts]
    inspected = {
        compute_pixel_digest(read_image(Page(result.image), ReadSettings(), color=False)): result.verdict
        for result in model.inspect_many(paths)
    }
    assert len(validated) >= 10 and len(set(validated.values())) > 1
    assert validated == {digest: inspected[digest] for digest in validated}
    counts = model.card.metrics["verdicts"].values()
    assert sum(row["review"] for row in counts) == list(validated.values()).count("review")
