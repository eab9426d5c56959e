"""`evaluate`: computes the metrics of models or recipes on labelled data, and writes a report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from waferlens.core.errors import UsageError
from waferlens.core.settings import to_list
from waferlens.datasets.samples import Dataset
from waferlens.evaluation.evaluator import Evaluation, Evaluator
from waferlens.evaluation.verdicts import evaluate_verdicts
from waferlens.formats.storage import create_output_directory, write_atomically
from waferlens.predictors.loading import Loadable, load_predictor
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import Recipe

_METRICS_FILE = "evaluation.json"
_REPORT_FILE = "evaluation.html"
_MASK_COMPARISON_FILE = "masks.png"
_RECIPE_PLOT_FILE = "verdicts.png"


@overload
def evaluate(model: Loadable, data: str | Path, out: str | Path | None = None, **options: Any) -> Evaluation: ...


@overload
def evaluate(
    model: list[Model] | list[Recipe] | list[str] | list[Path],
    data: str | Path,
    out: str | Path | None = None,
    **options: Any,
) -> list[Evaluation]: ...


def evaluate(
    model: Loadable | Sequence[Loadable],
    data: str | Path,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    references: str | Path | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Evaluation | list[Evaluation]:
    """Evaluate a model, or a list of models, on the test split of `data`.

    If `data` has no test split, all images that the model was not trained on are used.
    """
    data_path = Path(data)
    predictors = [load_predictor(source, config, settings) for source in to_list(model)]
    if not predictors:
        raise UsageError("Give at least one model to evaluate.")
    if references is not None:
        predictors = _attach_references(predictors, references)
    plot_file = predictors[0].spec.plot_file if isinstance(predictors[0], Model) else _RECIPE_PLOT_FILE
    if out is not None:
        create_output_directory(Path(out), (_METRICS_FILE, _REPORT_FILE, _MASK_COMPARISON_FILE, plot_file), overwrite)

    models = [predictor for predictor in predictors if isinstance(predictor, Model)]
    evaluator = Evaluator(data_path, models, progress)
    evaluations = []
    for predictor in predictors:
        if isinstance(predictor, Model):
            evaluations.append(evaluator.evaluate_model(predictor))
        else:
            evaluations.append(_evaluate_recipe(predictor, data_path, progress))

    result = evaluations[0] if isinstance(model, Loadable) else evaluations
    if out is not None:
        write_atomically(Path(out, _METRICS_FILE), json.dumps(result, indent=1).encode())
        _write_report(Path(out), plot_file, list(zip(predictors, evaluations, strict=True)), evaluator.mask_dataset)
    return result


def _attach_references(predictors: list[Model | Recipe], references: str | Path) -> list[Model | Recipe]:
    """Give `references` only to the predictors that need them, so that they can be compared with those that do not.

    If no predictor needs references, the first one raises the error that says so.
    """
    is_unused = not any(predictor.needs_references for predictor in predictors)
    return [
        predictor.with_settings({}, references) if predictor.needs_references or is_unused else predictor
        for predictor in predictors
    ]


def _evaluate_recipe(recipe: Recipe, data_path: Path, progress: bool) -> Evaluation:
    header = {"model": str(recipe.path), "task": "recipe", "data": str(data_path)}
    return header | evaluate_verdicts(recipe, data_path, progress)


def _write_report(
    output_directory: Path,
    plot_file: str,
    evaluated_predictors: list[tuple[Model | Recipe, Evaluation]],
    mask_dataset: Dataset | None,
) -> None:
    from waferlens.report.anomaly_evaluation import create_anomaly_section
    from waferlens.report.classifier_evaluation import create_classifier_section
    from waferlens.report.comparison import render_mask_comparison
    from waferlens.report.detector_evaluation import create_detector_section
    from waferlens.report.evaluation import write_evaluation_report
    from waferlens.report.recipe_evaluation import create_recipe_section
    from waferlens.report.segmenter_evaluation import create_segmenter_section

    section_factories = {
        "boxes": create_detector_section,
        "classes": create_classifier_section,
        "masks": create_segmenter_section,
        "scores": create_anomaly_section,
    }
    sections = []
    for predictor, evaluation in evaluated_predictors:
        if isinstance(predictor, Recipe):
            sections.append(create_recipe_section(evaluation))
            continue
        has_only_mask_metrics = predictor.spec.classifies_images and "classes" not in evaluation
        create_section = section_factories["masks" if has_only_mask_metrics else predictor.spec.report_section]
        sections.append(create_section(evaluation, predictor.card, predictor.inspect))

    mask_predictors = [
        (evaluation, predictor.inspect) for predictor, evaluation in evaluated_predictors if "IoU" in evaluation
    ]
    comparison_png = None
    if mask_predictors and mask_dataset:
        comparison_png = render_mask_comparison(mask_predictors, mask_dataset.samples)
    comparison_path = output_directory / _MASK_COMPARISON_FILE
    comparison_path.unlink(missing_ok=True)
    if comparison_png:
        write_atomically(comparison_path, comparison_png)
    write_evaluation_report(output_directory / _REPORT_FILE, output_directory / plot_file, sections, comparison_png)
