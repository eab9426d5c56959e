"""Inspection against reference images, by `compare` and by a trained detector."""

import math
from pathlib import Path

import cv2
import numpy as np

import waferlens
from benchmarks.context import Context
from benchmarks.datasets import read_gray_image
from benchmarks.measurement import Table, format_rate, format_score
from waferlens.datasets.box_layouts import read_box_dataset

_AREA_RANGES = {
    "of any area": (0, math.inf),
    "under 12 pixels in area": (0, 12),
    "of 12 to 24 pixels": (12, 25),
    "of 25 pixels or more": (25, math.inf),
}
_CAPTURE_RATES = (0.8, 0.9, 0.95, 0.98)


def measure_simulated_pairs(context: Context) -> Table:
    """Capture rate, false calls and speed of `compare` on simulated pairs of dies."""
    yield "Measure", "Figure"
    pair_count = context.scale_count(300)
    data = waferlens.simulate(
        context.create_scratch_directory(), kind="pairs", images=pair_count, seed=1, progress=False
    )
    defects = []  # (area, is_found) for each simulated defect
    false_call_count = 0
    for result in waferlens.Comparer(data / "references").inspect_many(data / "images"):
        mask = read_gray_image(data / "masks" / Path(result.image).relative_to(data / "images"))
        dilated_mask = cv2.dilate(mask, np.ones((3, 3), np.uint8))
        component_count, components = cv2.connectedComponents(dilated_mask)
        predicted_mask = result.mask_pixels()
        for index in range(1, component_count):
            is_found = predicted_mask is not None and predicted_mask[components == index].any()
            defects.append((np.count_nonzero(mask[components == index]), bool(is_found)))
        for defect in result.defects:
            assert defect.patch
            false_call_count += not dilated_mask[defect.patch.slices][defect.patch.pixels].any()

    for description, (min_area, max_area) in _AREA_RANGES.items():
        outcomes = [is_found for area, is_found in defects if min_area <= area < max_area]
        yield (
            f"Simulated defects found, {description}",
            f"{np.mean(outcomes):.1%} of {len(outcomes)}" if outcomes else "",
        )
    yield "False calls per pair", f"{false_call_count / pair_count:.2f}"
    summary = waferlens.compare(
        data / "images", data / "references", context.create_scratch_directory(), report=False, progress=False
    )
    yield "Pairs per second", format_rate(pair_count / summary.elapsed_seconds)


def measure_false_calls(context: Context) -> Table:
    """Detectors with references against `compare` on DeepPCB, at equal capture rates."""
    yield "Method", "mAP50", "mAP50-95", "False calls per image at 80% captured", "90%", "95%", "98%", "By default"
    data, references = context.get_data("deeppcb"), context.get_data("deeppcb/references")
    for name, model in (
        ("The detector", context.train_model("detect", data, references)),
        ("The detector with `slim = false`", context.train_model("detect", data, references, slim=False)),
    ):
        metrics = model.evaluate(data, references=references)
        false_call_cells = _count_false_calls(model.load(references=references, min_score=0.02), data)
        yield name, format_score(metrics["mAP50"]), format_score(metrics["mAP50-95"]), *false_call_cells
    yield "`compare`", "", "", *_count_false_calls(waferlens.Comparer(references, min_score=0.25), data)


def _count_false_calls(predictor: waferlens.Model | waferlens.Comparer, data: Path) -> list[str]:
    """A labelled box is captured by a call of any class whose centre lies in it. Every other call is false."""
    samples = [sample for sample in read_box_dataset(data, with_test=True).samples if sample.split == "test"]
    capture_scores: list[float] = []
    false_call_scores: list[float] = []
    accepted_capture_count = accepted_false_call_count = 0
    for sample, result in zip(samples, predictor.inspect_many([sample.page for sample in samples]), strict=True):
        # A box may be listed under several classes. Keep the first, which has the highest score.
        calls = list({defect.box: defect for defect in reversed(result.defects)}.values())
        centres = np.array([call.box for call in calls]).reshape(-1, 2, 2).mean(axis=1)
        scores = np.array([call.score for call in calls])
        is_accepted = np.array([call.accepted for call in calls], bool)
        corners = sample.boxes.corners[:, None]
        is_inside = ((centres >= corners[..., :2]) & (centres <= corners[..., 2:])).all(axis=2)  # [labels, calls]
        is_false = ~is_inside.any(axis=0)
        capture_scores += (is_inside * scores).max(axis=1, initial=0).tolist()
        false_call_scores += scores[is_false].tolist()
        accepted_capture_count += int((is_inside & is_accepted).any(axis=1).sum())
        accepted_false_call_count += int((is_false & is_accepted).sum())

    cells = []
    for capture_rate in _CAPTURE_RATES:
        threshold = np.quantile(capture_scores, 1 - capture_rate, method="lower")
        false_call_count = sum(score >= threshold for score in false_call_scores)
        cells.append(f"{false_call_count / len(samples):.2f}" if threshold else "not reached")
    default_capture_rate = accepted_capture_count / len(capture_scores)
    return [*cells, f"{accepted_false_call_count / len(samples):.2f}, at {default_capture_rate:.1%}"]
