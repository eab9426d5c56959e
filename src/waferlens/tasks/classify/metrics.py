"""Metrics that compare a classifier's predictions and decisions with the labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from waferlens.core.arrays import Array, Bools, Floats, Ints
from waferlens.core.image import Image
from waferlens.core.reasons import ReasonCode
from waferlens.core.result import Result, Verdict
from waferlens.datasets.class_names import is_clean_name
from waferlens.datasets.duplicates import compute_pixel_digest
from waferlens.datasets.samples import Dataset, Sample, get_class_key
from waferlens.inference.card import ClassThresholds
from waferlens.inference.frames import create_frame
from waferlens.inference.model_directory import HELD_OUT_FILE
from waferlens.metrics.calibration import compute_error_curve
from waferlens.metrics.classification import compute_class_metrics, compute_confusion_matrix
from waferlens.metrics.verdicts import compute_bounded_rate, compute_verdict_metrics
from waferlens.tasks.base import EvaluationContext, create_no_samples_error
from waferlens.tasks.classify.postprocess.held_out import HeldOutPredictions
from waferlens.tasks.classify.postprocess.reject_option import (
    DECISIONS,
    DEFECT,
    PASS,
    UNKNOWN,
    UNSURE,
    Decision,
    create_clean_mask,
    predict_held_out,
)

_MAX_CURVE_POINTS = 100
_MAX_LISTED_CASES = 24
# Caps a class's mean confidence, since half of the predictions are below the mean even if nearly all are confident.
_MAX_LABEL_ERROR_THRESHOLD = 0.75


@dataclass(frozen=True)
class ClassPredictions:
    true_classes: Ints
    probabilities: Floats  # images x classes
    decisions: Array  # one `Decision` for each image

    @property
    def predicted_classes(self) -> Ints:
        return np.asarray(self.probabilities.argmax(axis=1))

    @property
    def confidences(self) -> Floats:
        return np.asarray(self.probabilities.max(axis=1))

    @property
    def is_misclassified(self) -> Bools:
        return np.asarray(self.predicted_classes != self.true_classes)

    @property
    def is_automated(self) -> Bools:
        return np.isin(self.decisions, (DEFECT, PASS))


def compute_metrics(context: EvaluationContext, dataset: Dataset) -> dict[str, Any]:
    thresholds = ClassThresholds.model_validate(context.thresholds)
    labelled_results = context.predict_dataset(dataset)
    model_classes = context.model_directory.card.classes
    model_class_keys = {get_class_key(name) for name in model_classes}
    new_classes = [name for name in dataset.classes if get_class_key(name) not in model_class_keys]
    classes = model_classes + new_classes
    new_clean_mask = np.array([is_clean_name(name) for name in new_classes], bool)
    clean_mask = np.append(create_clean_mask(model_classes, thresholds.clean), new_clean_mask)

    inspected = _convert_results(labelled_results.pairs, dataset, classes)
    out_of_fold = _read_out_of_fold_predictions(context, dataset, classes, clean_mask, thresholds)
    samples, predictions = inspected
    split = labelled_results.split
    notes = labelled_results.notes
    if not samples and split != "test":
        samples, predictions = out_of_fold
        split = "out of fold"
        notes.append(
            "Each image was predicted by the part of the model that was not trained on it. "
            "The same images were used to choose the model's thresholds."
        )
    if not samples:
        raise create_no_samples_error(context.data)
    if new_classes:
        notes.append(f"The model was not trained on {', '.join(new_classes)}; those images count as misclassified.")

    return {
        "simulated": dataset.simulated,
        "split": split,
        **compute_label_metrics(predictions, classes),
        **compute_decision_metrics(predictions, classes, clean_mask),
        "error_by_share": _compute_error_by_automation_rate(predictions),
        "worst_mistakes": _describe_cases(samples, predictions, _rank_misclassifications(predictions), classes),
        "likely_wrong_labels": _describe_likely_label_errors([out_of_fold, inspected], classes),
        "failed_inputs": labelled_results.failed_inputs,
        "notes": notes,
    }


def get_decision(verdict: Verdict, reason_code: ReasonCode | None) -> Decision:
    """Map a verdict back to a decision. An image that the quality gate rejects counts as `UNKNOWN`."""
    if verdict == "defect":
        return DEFECT
    if verdict == "pass":
        return PASS
    return UNSURE if reason_code in (ReasonCode.UNSURE, ReasonCode.TOO_FEW_DEFECTS) else UNKNOWN


def compute_label_metrics(predictions: ClassPredictions, classes: list[str]) -> dict[str, Any]:
    """Score the most probable class of every image, including the images that go to review."""
    confusion_matrix = compute_confusion_matrix(predictions.true_classes, predictions.predicted_classes, len(classes))
    return {"images": len(predictions.true_classes)} | compute_class_metrics(confusion_matrix, classes)


def compute_decision_metrics(predictions: ClassPredictions, classes: list[str], clean_mask: Bools) -> dict[str, Any]:
    is_automated = predictions.is_automated
    is_defective = ~clean_mask[predictions.true_classes]
    verdicts = np.where(is_automated, predictions.decisions, "review")
    automated_count = int(is_automated.sum())
    error_count = int((predictions.is_misclassified & is_automated).sum())
    decision_counts = {}
    for index, name in enumerate(classes):
        class_decisions = predictions.decisions[predictions.true_classes == index]
        decision_counts[name] = {decision: int((class_decisions == decision).sum()) for decision in DECISIONS}
    return {
        "automated": compute_bounded_rate(automated_count, len(is_automated)),
        "errors": compute_bounded_rate(error_count, automated_count),
        **compute_verdict_metrics(zip(is_defective.tolist(), verdicts.tolist(), strict=True)),
        "decisions": decision_counts,
    }


def _compute_error_by_automation_rate(predictions: ClassPredictions) -> list[list[float]]:
    """Return [automation rate, error rate] points, for a threshold on the confidence alone."""
    _, automated_counts, error_counts = compute_error_curve(predictions.confidences, predictions.is_misclassified)
    points = np.column_stack([automated_counts / len(predictions.true_classes), error_counts / automated_counts])
    indices = np.unique(np.linspace(0, len(points) - 1, _MAX_CURVE_POINTS).round().astype(int))
    return list(points[indices].round(4).tolist())


def _rank_misclassifications(predictions: ClassPredictions) -> Ints:
    """Return image indices: escapes, then other automated errors, then the rest, each by descending confidence."""
    order = np.lexsort((-predictions.confidences, ~predictions.is_automated, predictions.decisions != PASS))
    return order.compress(predictions.is_misclassified[order])


def _find_likely_label_errors(predictions: ClassPredictions) -> Ints:
    """Find the images that score higher for another class than that class's images do on average.

    This is the criterion of confident learning. The indices are sorted by ascending probability of the label.
    """
    labels = predictions.true_classes
    class_count = predictions.probabilities.shape[1]
    label_probabilities = predictions.probabilities[np.arange(len(labels)), labels]
    probability_sums = np.bincount(labels, label_probabilities, minlength=class_count)
    image_counts = np.bincount(labels, minlength=class_count)
    mean_probabilities = np.where(image_counts > 0, probability_sums / np.maximum(image_counts, 1), 1)
    class_thresholds = mean_probabilities.clip(max=_MAX_LABEL_ERROR_THRESHOLD)
    is_confident = predictions.confidences >= class_thresholds[predictions.predicted_classes]
    is_likely_error = predictions.is_misclassified & is_confident
    order = np.argsort(label_probabilities, kind="stable")
    return order.compress(is_likely_error[order])


def _convert_results(
    pairs: list[tuple[Sample, Result]], dataset: Dataset, classes: list[str]
) -> tuple[list[Sample], ClassPredictions]:
    """Skip the results without probabilities, which are those of failed inputs."""
    samples = []
    probability_rows = []
    decisions = []
    for sample, result in pairs:
        if result.probabilities:
            samples.append(sample)
            probability_rows.append([result.probabilities.get(name, 0) for name in classes])
            decisions.append(get_decision(result.verdict, result.reason_code))
    probabilities = np.array(probability_rows, float).reshape(-1, len(classes))
    true_classes = _get_true_classes(samples, dataset, classes)
    return samples, ClassPredictions(true_classes, probabilities, np.array(decisions, str))


def _read_out_of_fold_predictions(
    context: EvaluationContext, dataset: Dataset, classes: list[str], clean_mask: Bools, thresholds: ClassThresholds
) -> tuple[list[Sample], ClassPredictions]:
    """Pair the model's stored held-out predictions with the current labels of the same images in `dataset`."""
    model_directory = context.model_directory
    held_out = HeldOutPredictions.from_bytes(model_directory.read_file(HELD_OUT_FILE))
    row_by_digest = {digest: row for row, digest in enumerate(held_out.digests.tolist())}
    gate = context.quality_gate

    def match_image(image: Image) -> tuple[int, bool] | None:
        """Return the image's row in `held_out`, and whether the quality gate rejects the image."""
        row = row_by_digest.get(int(compute_pixel_digest(image), 16))
        if row is None:
            return None
        frame = create_frame(image, gate.preprocessing)
        return row, gate.check_frame(frame, image.pixel_size_nm, held_out.embeddings[row, 1]) is not None

    candidates = [sample for sample in dataset.samples if sample.split != "test"]
    matches = context.map_images(match_image, candidates)
    samples = [sample for sample, match in zip(candidates, matches, strict=True) if match]
    rows = np.array([row for row, _ in filter(None, matches)], np.int64)
    rejected_mask = np.array([is_rejected for _, is_rejected in filter(None, matches)], bool)

    probabilities, decisions = predict_held_out(held_out, clean_mask, thresholds)
    pass_rule = model_directory.card.pass_rule
    if pass_rule and pass_rule.missing_defects:
        decisions = np.where(decisions == PASS, UNSURE, decisions)
    decisions = np.where(rejected_mask, UNKNOWN, decisions[rows])
    new_class_count = len(classes) - probabilities.shape[1]
    probabilities = np.pad(probabilities[rows], ((0, 0), (0, new_class_count)))
    return samples, ClassPredictions(_get_true_classes(samples, dataset, classes), probabilities, decisions)


def _get_true_classes(samples: list[Sample], dataset: Dataset, classes: list[str]) -> Ints:
    """Convert the samples' labels from indices into `dataset.classes` to indices into `classes`."""
    index_by_key = {get_class_key(name): index for index, name in enumerate(classes)}
    names = [dataset.classes[sample.boxes.classes[0]] for sample in samples]
    return np.array([index_by_key[get_class_key(name)] for name in names], np.int64)


def _describe_likely_label_errors(
    subsets: list[tuple[list[Sample], ClassPredictions]], classes: list[str]
) -> list[dict[str, Any]]:
    """List each page once, by descending score. A later subset overrides an earlier one."""
    case_by_page = {}
    for samples, predictions in subsets:
        for case in _describe_cases(samples, predictions, _find_likely_label_errors(predictions), classes):
            case_by_page[case["image"], case["page"]] = case
    return sorted(case_by_page.values(), key=lambda case: -case["score"])[:_MAX_LISTED_CASES]


def _describe_cases(
    samples: list[Sample], predictions: ClassPredictions, indices: Ints, classes: list[str]
) -> list[dict[str, Any]]:
    predicted_classes = predictions.predicted_classes
    confidences = predictions.confidences
    return [
        {
            "image": samples[index].page.path,
            "page": samples[index].page.index,
            "labelled": classes[predictions.true_classes[index]],
            "guess": classes[predicted_classes[index]],
            "score": round(float(confidences[index]), 5),
            "decision": str(predictions.decisions[index]),
        }
        for index in indices[:_MAX_LISTED_CASES]
    ]
