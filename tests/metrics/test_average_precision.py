import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.builders.scenes import create_coco_document, create_random_boxes
from waferlens.core.boxes import Boxes, get_box_sides
from waferlens.metrics.average_precision import compute_precision_curves


def create_noisy_predictions(rng, labels):
    copies = labels[rng.integers(len(labels), size=2 * len(labels))] if len(labels) else labels
    corners = copies.corners + rng.normal(0, 0.08, (len(copies), 4)) * np.tile(get_box_sides(copies.corners), 2)
    noisy_copies = Boxes(corners, copies.classes, rng.random(len(copies)))
    predictions = Boxes.concatenate([noisy_copies, create_random_boxes(rng, 3, class_count=4)])
    return Boxes(predictions.corners, predictions.classes, predictions.scores.round(1))  # rounding creates ties


@pytest.mark.parametrize("seed", range(12))
def test_average_precision_matches_pycocotools(seed):
    rng = np.random.default_rng(seed)
    ground_truth = [create_random_boxes(rng, rng.integers(8), extent=60) for _ in range(15)]
    predictions = [create_noisy_predictions(rng, labels) for labels in ground_truth]

    coco = COCO()
    scenes = {str(image_id): (np.zeros((9, 9)), labels) for image_id, labels in enumerate(ground_truth)}
    coco.dataset = create_coco_document(scenes, "abcd")
    coco.dataset["info"] = {}
    coco.createIndex()
    detections = [
        {
            "image_id": image_id,
            "category_id": 10 + int(class_index),
            "bbox": [*box[:2], *get_box_sides(box)],
            "score": score,
        }
        for image_id, boxes in enumerate(predictions)
        for box, class_index, score in zip(boxes.corners, boxes.classes, boxes.scores, strict=True)
    ]
    coco_evaluation = COCOeval(coco, coco.loadRes(detections), "bbox")
    coco_evaluation.evaluate()
    coco_evaluation.accumulate()
    coco_evaluation.summarize()

    curves = compute_precision_curves(predictions, ground_truth)
    assert (curves.compute_ap50_95(), curves.compute_ap50()) == pytest.approx(coco_evaluation.stats[:2], abs=1e-9)
    assert curves.compute_ap50(1) == pytest.approx(coco_evaluation.eval["precision"][0, :, 1, 0, 2].mean(), abs=1e-9)


def test_average_precision_is_undefined_without_labels_and_zero_without_predictions():
    boxes = create_random_boxes(np.random.default_rng(0), 3)
    no_boxes = Boxes.from_labels([], [])
    assert compute_precision_curves([boxes], [no_boxes]).compute_ap50() is None
    assert compute_precision_curves([no_boxes], [boxes]).compute_ap50() == 0
