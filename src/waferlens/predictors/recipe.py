"""Recipes: a sequence of models that screen, classify and measure, with limits that decide the verdict."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from waferlens.core.boxes import compute_intersection_area
from waferlens.core.errors import UsageError, format_unknown_name
from waferlens.core.image import Image
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.datasets.samples import get_class_key
from waferlens.formats.config import load_settings
from waferlens.inference.card import choose_data_bar_height
from waferlens.inference.inputs import Input
from waferlens.inference.limits import Limits, apply_limits
from waferlens.inference.pipeline import References
from waferlens.inference.settings import InspectSettings
from waferlens.inference.verdict import Findings, Prediction, decide_verdict
from waferlens.predictors.base import Predictor
from waferlens.predictors.description import PredictorDescription
from waferlens.predictors.model import Model
from waferlens.tasks.registry import TASK_NAMES, get_task_spec

RECIPE_STEPS = ("screen", "classify", "measure")


class RecipeFile(InspectSettings):
    screen: str | None = None
    classify: str | None = None
    measure: str | None = None
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _require_step(self) -> Self:
        if not (self.screen or self.classify or self.measure):
            raise ValueError("A recipe must set at least one of screen, classify and measure to a model directory.")
        return self

    @classmethod
    def from_file(cls, path: Path) -> Self:
        values = load_settings(path, {})
        try:
            return cls.parse(values)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None

    @property
    def non_step_values(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(RECIPE_STEPS), exclude_defaults=True)

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(InspectSettings.model_fields), exclude_unset=True)


class Recipe(Predictor[InspectSettings]):
    path: Path

    def __init__(
        self,
        path: Path,
        steps: dict[str, Model],
        recipe_file: RecipeFile,
        settings: InspectSettings,
        references: Input | References | None = None,
    ) -> None:
        self.path = path
        self.steps = steps
        self.recipe_file = recipe_file
        # The primary model determines the class of each defect.
        self.primary_model = steps.get("classify") or steps.get("measure") or steps["screen"]
        self.classes = self.primary_model.classes
        self.color = any(model.color for model in steps.values())
        self.needs_references = any(model.needs_references for model in steps.values())
        self.gives_masks = self.primary_model.gives_masks or "measure" in steps
        self.identities = (self._compute_identity(0), self._compute_identity(1))
        self.stored_data_bar_height = choose_data_bar_height(model.card for model in steps.values())
        self._validate_steps()
        self._validate_limits()
        super().__init__(settings, references)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.path, self.steps, self.recipe_file, self.settings, self.references)

    @property
    def description(self) -> PredictorDescription:
        descriptions = {step: model.description for step, model in self.steps.items()}
        details = {
            step.capitalize(): f"{description.name}, trained on {description.details['Trained on']}"
            for step, description in descriptions.items()
        }
        for name, value in self.recipe_file.limits.model_dump(exclude_defaults=True).items():
            title = name.replace("_", " ").capitalize()
            details[title] = ", ".join(value) if isinstance(value, list) else str(value)
        # An image passes if the first model passes it, unless limits also pass images with defects.
        first_description = next(descriptions[step] for step in RECIPE_STEPS if step in descriptions)
        verdict_rates = {
            f"{title} of {first_description.name} alone": text
            for title, text in first_description.verdict_rates.items()
        }
        return replace(
            self.primary_model.description,
            verdict_rates=verdict_rates,
            name=self.path.stem,
            details=details,
            simulated=any(description.simulated for description in descriptions.values()),
            measures_defects=self.gives_masks,
        )

    def find_defects(self, image: Image, settings: InspectSettings, use_all_threads: bool) -> Findings:
        def run_step(model: Model) -> Prediction:
            return decide_verdict(model.find_defects(image, _get_step_settings(model, settings), use_all_threads))

        screen_model = self.steps.get("screen")
        measure_model = self.steps.get("measure")

        screening = run_step(screen_model) if screen_model else None
        if screening and screening.verdict == "pass":
            return screening.findings

        primary = screening if screening and self.primary_model is screen_model else run_step(self.primary_model)
        findings = primary.findings
        if screening and screening is not primary:
            if not findings.accepted_defects or findings.review_reason:  # no defect, or one of an unknown class
                reason = Reason(ReasonCode.UNKNOWN_DEFECT) if screening.verdict == "defect" else screening.reason
                return replace(screening.findings, review_reason=reason, appearance=findings.appearance)
            # An anomaly model's quality gate is fitted to good images only, so a defect that it found may trigger it.
            if not screening.findings.accepted_defects:
                findings = _add_quality_checks(findings, screening.findings)

        if primary.verdict != "pass" and measure_model and measure_model is not self.primary_model:
            measured = run_step(measure_model).findings
            if measured.accepted_defects:
                findings = _merge_outlines(findings, measured)
                findings = _add_quality_checks(findings, measured)

        if primary.verdict == "review":  # the regions of the `measure` step must not change this verdict
            return replace(findings, review_reason=primary.reason)
        return findings

    def apply_limits(self, prediction: Prediction, image: Image) -> Prediction:
        return apply_limits(prediction, image, self.recipe_file.limits)

    def _compute_identity(self, index: int) -> str:
        """Hash `identities[index]` of each model, and the recipe's non-default settings and limits.

        Runs and workspaces store this hash, so the hashed text must never change for an existing recipe.
        """
        step_identities = "".join(f"{step} {model.identities[index]}" for step, model in self.steps.items())
        content = step_identities + str(self.recipe_file.non_step_values)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def _validate_steps(self) -> None:
        for step, model in self.steps.items():
            if step not in model.spec.recipe_steps:
                tasks = " or ".join(name for name in TASK_NAMES if step in get_task_spec(name).recipe_steps)
                raise UsageError(
                    f"{self.path}: {step} takes a {tasks} model, but the task of {model.path} is {model.card.task}."
                )

    def _validate_limits(self) -> None:
        limits = self.recipe_file.limits
        class_keys = set(map(get_class_key, self.classes))
        for name in limits.killer_classes:
            if get_class_key(name) not in class_keys:
                raise UsageError(f"{self.path}: killer_classes: {format_unknown_name('class', name, self.classes)}")
        has_exact_extents = self.primary_model.spec.gives_exact_extents or "measure" in self.steps
        if limits.requires_outlines and not has_exact_extents:
            raise UsageError(
                f"{self.path}: max_size, max_count and max_coverage need a detector, or a segmenter to measure."
            )

    def _validate_settings(self, settings: InspectSettings) -> None:
        if not any(model.spec.classifies_images for model in self.steps.values()):
            settings.reject_settings("error_rate", reason="a recipe without a classifier")
        for model in self.steps.values():
            model._validate_settings(_get_step_settings(model, settings))


def _add_quality_checks(findings: Findings, other: Findings) -> Findings:
    return replace(findings, quality_checks=findings.quality_checks + other.quality_checks)


def _get_step_settings(model: Model, settings: InspectSettings) -> InspectSettings:
    """Return `settings`, without `error_rate` unless `model` is a classifier."""
    if settings.error_rate is None or model.spec.classifies_images:
        return settings
    return settings.model_copy(update={"error_rate": None})


def _merge_outlines(primary: Findings, measured: Findings) -> Findings:
    """Replace the accepted defects of `primary` with the segmenter's regions in `measured`.

    Each region gets the classifier's label, or the label of the detected box that it overlaps most.
    """
    primary_defects = primary.accepted_defects
    if not primary_defects:
        return primary
    regions = measured.accepted_defects
    is_classifier = primary.probabilities is not None
    region_boxes = np.array([region.box for region in regions])
    primary_boxes = np.array([defect.box for defect in primary_defects])
    intersections = compute_intersection_area(region_boxes[:, None], primary_boxes)  # [regions, primary defects]
    defects = []
    for region, areas in zip(regions, intersections, strict=True):
        if is_classifier or areas.any():
            best_match = primary_defects[int(areas.argmax())]
            defects.append(replace(region, label=best_match.label, score=best_match.score, unsure=best_match.unsure))
        else:
            defects.append(replace(region, unsure=True))
    if not is_classifier:  # a detected box without a segmented region is still a defect
        defects += [defect for defect, areas in zip(primary_defects, intersections.T, strict=True) if not areas.any()]
    defects += [defect for defect in primary.defects if not defect.accepted]
    defects.sort(key=lambda defect: -defect.score)
    return replace(primary, defects=defects, evidence=measured.evidence, has_exact_extents=True)
