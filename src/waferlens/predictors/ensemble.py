"""A model that combines the boxes of several detectors, or of flipped views of one detector."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.boxes import Boxes
from waferlens.core.image import Image
from waferlens.core.reasons import Reason
from waferlens.datasets.samples import get_class_key
from waferlens.imaging.fusion import BOX_COMBINERS
from waferlens.inference.card import BoxThresholds
from waferlens.inference.features import FeatureRecorder
from waferlens.inference.frames import create_frame
from waferlens.inference.inputs import Input
from waferlens.inference.model_directory import ModelDirectory
from waferlens.inference.network_configs import EnsembleConfig
from waferlens.inference.pass_rule import PassRule, Suspicion
from waferlens.inference.pipeline import References
from waferlens.inference.settings import InspectSettings
from waferlens.inference.verdict import Findings
from waferlens.predictors.model import Model

ENSEMBLE_ARCH = "ensemble"

_MIN_CANDIDATE_SCORE = 0.02  # not a setting, because every candidate affects the fused box
_FLIP_AXES = {None: (), "horizontal": (1,), "vertical": (0,), "both": (0, 1)}


def get_member_directory(index: int) -> str:
    return f"members/{index}"


@dataclass(frozen=True)
class EnsembleCandidates:
    """An ensemble's output for one image, before thresholds are applied."""

    boxes: Boxes  # in the pixels of the original image
    recorders: list[FeatureRecorder]  # one for each member
    image_size: tuple[int, int]
    gate_reason: Reason | None

    def compute_suspicion(self, best_score: float | None = None, excluded_boxes: Floats | None = None) -> Suspicion:
        """Average the members' suspicions. `best_score` defaults to that of the best box."""
        if best_score is None:
            best_score = float(self.boxes.scores.max(initial=0))
        suspicions = [
            recorder.compute_suspicion(best_score, self.image_size, excluded_boxes) for recorder in self.recorders
        ]
        return max(suspicions)._replace(
            score=fmean(suspicion.score for suspicion in suspicions), area=suspicions[0].area
        )


class Ensemble(Model):
    def __init__(
        self,
        model_directory: ModelDirectory,
        settings: InspectSettings,
        references: Input | References | None = None,
        members: list[ModelDirectory] | None = None,
    ) -> None:
        """`members` replaces the stored members while the ensemble is being created and is not yet on disk."""
        self._config = EnsembleConfig.model_validate(model_directory.card.network)
        if not members:
            members = [
                ModelDirectory.open(model_directory.path / get_member_directory(index))
                for index in range(len(self._config.names))
            ]
        self._members = [Model(member, settings) for member in members]
        super().__init__(model_directory, settings, references)

    @property
    def thresholds(self) -> BoxThresholds:
        return BoxThresholds.model_validate(self.card.thresholds)

    def find_defects(self, image: Image, settings: InspectSettings, use_all_threads: bool) -> Findings:
        candidates = self.find_candidates(image, settings, use_all_threads)
        return self.create_findings(candidates, self.thresholds, self.card.pass_rule, settings.min_score)

    def find_candidates(self, image: Image, settings: InspectSettings, use_all_threads: bool) -> EnsembleCandidates:
        image_size = (image.width, len(image.picture))
        view_boxes = []
        view_weights = []
        recorders = []
        gate_reason = None
        for member, weight, class_map in zip(self._members, self._config.weights, self._class_maps, strict=True):
            frame = create_frame(image, member.card.preprocessing)
            recorder = FeatureRecorder((frame.width, frame.height))
            engine = member.get_engine(settings, use_all_threads)
            for flip in (None, *self._config.flips):
                axes = _FLIP_AXES[flip]
                view = replace(frame, pixels=np.ascontiguousarray(np.flip(frame.pixels, axes)))
                boxes = self.ensembling.find_boxes(
                    view, engine, member.card.network, _MIN_CANDIDATE_SCORE, None if flip else recorder
                )
                boxes = boxes.flip_corners((1 in axes, 0 in axes), (frame.width, frame.height))
                boxes = replace(boxes, classes=class_map[boxes.classes])
                view_boxes.append(boxes.scale_corners(image_size[0] / frame.width, image_size[1] / frame.height))
                view_weights.append(weight)
            recorders.append(recorder)
            gate_reason = gate_reason or member.quality_gate.check_frame(
                frame, image.pixel_size_nm, recorder.scene_features
            )
        combine_boxes = BOX_COMBINERS[self._config.method]
        return EnsembleCandidates(
            combine_boxes(view_boxes, view_weights, self._config.iou), recorders, image_size, gate_reason
        )

    def create_findings(
        self,
        candidates: EnsembleCandidates,
        thresholds: BoxThresholds,
        pass_rule: PassRule | None,
        min_score: float | None = None,
    ) -> Findings:
        return replace(
            self.ensembling.create_findings(candidates.boxes, self.classes, thresholds, min_score),
            suspicion=candidates.compute_suspicion(),
            pass_rule=pass_rule,
            quality_checks=(lambda: candidates.gate_reason,),
        )

    def _prepare_inference(self) -> None:
        assert self.spec.ensembling
        self.ensembling = self.spec.ensembling
        class_keys = list(map(get_class_key, self.classes))
        # For each member, the ensemble's class index of each of its classes.
        self._class_maps = [
            np.array([class_keys.index(get_class_key(name)) for name in member.classes]) for member in self._members
        ]

    def _validate_settings(self, settings: InspectSettings) -> None:
        for member in self._members:
            member._validate_settings(settings)
