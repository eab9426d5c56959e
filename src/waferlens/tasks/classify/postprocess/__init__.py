"""Runs a classifier on a frame's tiles, and converts its outputs to a class, defects and a heat map."""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from waferlens.core.arrays import Bools, Floats
from waferlens.core.errors import InputError
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.core.result import Defect, Evidence
from waferlens.inference.card import ClassThresholds, InputSize
from waferlens.inference.engine import Network, check_finite
from waferlens.inference.frames import INPUT_SIDE_RATIO_RANGE, Frame
from waferlens.inference.model_directory import HELD_OUT_FILE, ModelDirectory
from waferlens.inference.settings import InspectSettings
from waferlens.inference.verdict import Findings
from waferlens.metrics.calibration import softmax
from waferlens.tasks.classify.postprocess.activation_maps import localize_defect, normalize_activation_map
from waferlens.tasks.classify.postprocess.held_out import HeldOutPredictions
from waferlens.tasks.classify.postprocess.reject_option import (
    DEFECT,
    PASS,
    UNKNOWN,
    UNSURE,
    Decision,
    apply_thresholds,
    choose_thresholds,
    compute_calibrated_probabilities,
    create_clean_mask,
)

MAX_TILES = 2500

_PRIORITY_BY_DECISION: dict[Decision, int] = {PASS: 0, UNSURE: 1, UNKNOWN: 2, DEFECT: 3}
_POOLING_SHARPNESS = 4.0  # the inverse temperature of the cell weights in the defect embedding
_TILE_OVERLAP_FRACTION = 0.2
_AREA_TOLERANCE_FACTOR = 1.2  # allows for the rounding of a frame's sides


@dataclass(frozen=True)
class ClassifierOutputs:
    logits: Floats  # heads x classes
    activation_maps: Floats  # classes x rows x columns
    embeddings: Floats  # 2 x features: pooled where the defect evidence is strongest, and over the whole scene


@dataclass(frozen=True)
class _TilePrediction:
    priority: tuple[int, float]  # of the decision, then the highest probability of a defect class
    probabilities: Floats
    decision: Decision
    embeddings: Floats  # as in `ClassifierOutputs`


class ClassifyPostprocessor:
    def __init__(self, model_directory: ModelDirectory) -> None:
        self._card = model_directory.card
        self._input_size = InputSize.model_validate(self._card.preprocessing.fit)
        self._held_out = HeldOutPredictions.from_bytes(model_directory.read_file(HELD_OUT_FILE))
        stored_thresholds = ClassThresholds.model_validate(self._card.thresholds)
        self._clean_mask = create_clean_mask(self._card.classes, stored_thresholds.clean)
        self._thresholds_by_error_rate = {None: stored_thresholds, stored_thresholds.error_rate: stored_thresholds}

    def get_thresholds(self, settings: InspectSettings) -> ClassThresholds:
        """Return the stored thresholds, or recalibrate them for another `settings.error_rate`."""
        error_rate = settings.error_rate
        if error_rate is not None and error_rate not in self._thresholds_by_error_rate:
            training_settings = self._card.training.settings
            self._thresholds_by_error_rate[error_rate] = choose_thresholds(
                self._held_out,
                self._card.classes,
                self._clean_mask,
                error_rate,
                training_settings["escape_rate"],
                training_settings["unknown_rate"],
            )
        return self._thresholds_by_error_rate[error_rate]

    def find_defects(
        self, frame: Frame, network: Network, size: tuple[int, int], settings: InspectSettings
    ) -> Findings:
        predictions, activation_maps = self._predict_tiles(frame, network, self.get_thresholds(settings))
        prediction = max(predictions, key=lambda prediction: prediction.priority)
        findings = create_findings(
            frame,
            prediction.probabilities,
            prediction.decision,
            activation_maps,
            self._card.classes,
            self._clean_mask,
            self._input_size,
            size,
            settings.min_score,
        )
        return replace(
            findings,
            appearance=self._held_out.encode_appearance(prediction.embeddings[0]),
            scene_features=np.mean([tile_prediction.embeddings[1] for tile_prediction in predictions], axis=0),
        )

    def _predict_tiles(
        self, frame: Frame, network: Network, thresholds: ClassThresholds
    ) -> tuple[list[_TilePrediction], Floats]:
        """Return the prediction for each tile, and the merged activation maps of all tiles."""
        stride = self._input_size.step
        map_shape = (len(self._clean_mask), frame.height // stride, frame.width // stride)
        merged_maps = np.full(map_shape, -np.inf, np.float32)
        predictions = []
        for x, y, width, height in compute_tile_windows(frame, self._input_size):
            outputs = aggregate_member_outputs(network(frame.extract_window(x, y, width, height)), self._clean_mask)
            predictions.append(self._classify_tile(outputs, thresholds))

            _, row_count, column_count = outputs.activation_maps.shape
            top, left = y // stride, x // stride
            window = merged_maps[:, top : top + row_count, left : left + column_count]
            np.maximum(window, outputs.activation_maps, out=window)
        return predictions, merged_maps

    def _classify_tile(self, outputs: ClassifierOutputs, thresholds: ClassThresholds) -> _TilePrediction:
        probabilities = compute_calibrated_probabilities(outputs.logits, thresholds.head_weights)
        distances = self._held_out.compute_neighbor_distances(outputs.embeddings, int(probabilities.argmax()))
        decisions = apply_thresholds(probabilities[None], np.array([distances]), self._clean_mask, thresholds)
        decision: Decision = decisions.item()
        priority = (_PRIORITY_BY_DECISION[decision], float(probabilities[~self._clean_mask].max()))
        return _TilePrediction(priority, probabilities, decision, outputs.embeddings)


def create_findings(
    frame: Frame,
    probabilities: Floats,
    decision: Decision,
    activation_maps: Floats,
    classes: list[str],
    clean_mask: Bools,
    input_size: InputSize,
    image_size: tuple[int, int],
    min_score: float | None = None,
) -> Findings:
    """Localize the most probable defect class unless `decision` is `PASS`, and any class that reaches `min_score`."""
    if frame.intensity_range == 0:  # in a blank image the network responds only to its own padding
        decision = UNKNOWN
        activation_maps = np.zeros_like(activation_maps)
    scores = probabilities.round(5).tolist()
    # An image that goes to review gets its most probable defect class localized, even if a clean class scores higher.
    defect_classes = (index for index in np.argsort(-probabilities, kind="stable") if not clean_mask[index])
    defects = []
    evidence = None
    for rank, class_index in enumerate(defect_classes):
        is_accepted = rank == 0 and decision != PASS
        is_listed = is_accepted or (min_score is not None and scores[class_index] >= min_score)
        if rank > 0 and not is_listed:
            break
        heat_map = normalize_activation_map(activation_maps[class_index], input_size.offset)
        if is_listed:
            is_unsure = is_accepted and decision != DEFECT
            image_defect = Defect(
                classes[class_index], scores[class_index], (0, 0, *image_size), is_accepted, is_unsure
            )
            defects += localize_defect(heat_map, image_size, image_defect)
        if rank == 0:
            evidence = Evidence(heat_map * np.float32(probabilities[~clean_mask].sum()), image_size)
    predicted_class = int(probabilities.argmax())
    return Findings(
        label=classes[predicted_class],
        score=scores[predicted_class],
        defects=sorted(defects, key=lambda defect: -defect.score),
        probabilities=dict(zip(classes, scores, strict=True)),
        evidence=evidence,
        review_reason=Reason(ReasonCode.UNKNOWN) if decision == UNKNOWN else None,
    )


def aggregate_member_outputs(
    outputs: list[Floats], clean_mask: Bools, member_mask: Bools | slice = slice(None)
) -> ClassifierOutputs:
    """Average the logits and maps of the members in `member_mask`, and pool the features into embeddings."""
    member_logits, member_maps, features = outputs
    logits = member_logits[member_mask].mean(axis=0)
    maps = member_maps[member_mask].mean(axis=0)
    cell_weights = softmax(_POOLING_SHARPNESS * maps[~clean_mask].max(axis=0).ravel()).astype(np.float32)
    cell_features = features.reshape(len(features), -1)  # features x cells
    # einsum instead of a matrix product, because BLAS would start threads that compete with the engine's.
    defect_embedding = np.einsum("dc,c->d", cell_features, cell_weights)
    scene_embedding = np.einsum("dc->d", cell_features) / len(cell_weights)
    embeddings = np.stack([defect_embedding, scene_embedding])
    return ClassifierOutputs(check_finite(logits), maps, check_finite(embeddings))


def compute_tile_windows(frame: Frame, input_size: InputSize) -> list[tuple[int, int, int, int]]:
    """Return (x, y, width, height) for each tile."""
    max_untiled_area = _AREA_TOLERANCE_FACTOR * (INPUT_SIDE_RATIO_RANGE[1] * input_size.side) ** 2
    if not input_size.square and frame.width * frame.height <= max_untiled_area:
        return [(0, 0, frame.width, frame.height)]
    width = min(input_size.side, frame.width)
    height = min(input_size.side, frame.height)
    x_offsets = _compute_tile_offsets(frame.width, width, input_size.step)
    y_offsets = _compute_tile_offsets(frame.height, height, input_size.step)
    tile_count = len(x_offsets) * len(y_offsets)
    if tile_count > MAX_TILES:
        raise InputError(
            f"the image exceeds this classifier's size limit: it needs {tile_count:,} tiles, "
            f"and the maximum is {MAX_TILES:,}"
        )
    return [(x, y, width, height) for y, x in product(y_offsets, x_offsets)]


def _compute_tile_offsets(frame_length: int, tile_length: int, stride: int) -> list[int]:
    """Return evenly spaced offsets along one axis, rounded to multiples of `stride`."""
    max_offset = frame_length - tile_length
    tile_count = 1 + math.ceil(max_offset / (tile_length * (1 - _TILE_OVERLAP_FRACTION)))
    return sorted({round(offset / stride) * stride for offset in np.linspace(0, max_offset, tile_count).tolist()})
