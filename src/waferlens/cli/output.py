"""The console output and the exit status of the commands. The status is 1 if any input failed."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from waferlens.core.text import format_count

if TYPE_CHECKING:
    from waferlens.predictors.model import Model
    from waferlens.report.summary import RunSummary

_MAX_LISTED_ITEMS = 10
_MAX_INLINE_LIST_LENGTH = 100  # in characters
_JSON_ONLY_KEYS = ("history", "gate", "settings", "distances")  # too large for the text output
_HIDDEN_WAFER_KEYS = ("id", "defects", "columns")
_RATE_TITLES = {
    "automated": "Classified without review",
    "errors": "Errors among those",
    "escapes": "Escapes (defective images passed)",
    "overkill": "Overkill (clean images flagged)",
    "to_review": "Sent to review",
    "wrong_class": "Sure calls with the wrong class",
    "defects_found": "Defects found",
}
_HIGHER_IS_BETTER_KEYS = ("automated", "defects_found")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_info(info: dict[str, Any], indent: str = "") -> None:
    """Print the result of `waferlens.info` as indented `key: value` lines."""
    child_indent = indent + "  "
    for key, value in info.items():
        if key in _JSON_ONLY_KEYS and isinstance(value, dict | list):
            continue
        if key == "wafers":
            for wafer in value:
                print(f"{indent}wafer {wafer['id']}:")
                print_info({name: wafer[name] for name in wafer if name not in _HIDDEN_WAFER_KEYS}, child_indent)
        elif isinstance(value, dict) and any(isinstance(child, dict | list) for child in value.values()):
            print(f"{indent}{key}:")
            print_info(value, child_indent)
        elif isinstance(value, list) and len(_format_value(value)) > _MAX_INLINE_LIST_LENGTH:
            listed_items = value if key == "problems" else value[:_MAX_LISTED_ITEMS]
            print(f"{indent}{key}:")
            for item in listed_items:
                print(f"{child_indent}{item}")
            if len(listed_items) < len(value):
                print(f"{child_indent}... and {len(value) - len(listed_items)} more")
        else:
            print(f"{indent}{key}: {_format_value(value)}")


def print_model_and_exit(model: Model) -> NoReturn:
    card = model.card
    metrics = dict(card.current_metrics)
    thresholds = card.thresholds.model_dump()
    split_name = "simulated validation" if card.trained_on.simulated else "validation"
    print(f"Model saved to {model.model_directory.path} ({card.precisions[0]}).")
    print(f"Results on {metrics['images']} {split_name} images:")
    if "accuracy" in metrics:
        _print_classification_metrics(metrics, thresholds)
    if "distances" in metrics:
        print(f"About {thresholds['false_call_rate']:.1%} of good images will get the verdict defect.")
    if "IoU" in metrics:
        _print_mask_metrics(metrics)
    if "mAP50" in metrics:
        _print_average_precisions(metrics)
        _print_call_rates("Sure and unsure calls", metrics)
    _print_rate(metrics, "overkill")
    _print_verdict_rates(model.description.verdict_rates)
    raise typer.Exit(1 if card.trained_on.failed_inputs else 0)


def print_evaluation(evaluation: dict[str, Any]) -> None:
    image_noun = "simulated images" if evaluation["simulated"] else "images"
    print(f"{evaluation['model']} on {evaluation['images']} {image_noun} (split: {evaluation['split']})")
    if "accuracy" in evaluation:
        _print_classification_metrics(evaluation, evaluation["thresholds"])
    if "mAP50" in evaluation:
        _print_average_precisions(evaluation)
        _print_call_rates("Sure and unsure calls", evaluation["with_review"])
        _print_call_rates("Sure calls only", evaluation["sure_only"])
    if "by_image" in evaluation:
        _print_anomaly_metrics(evaluation)
    if "IoU" in evaluation:
        _print_mask_metrics(evaluation)
    for key in ("wrong_class", "overkill", "escapes", "to_review"):
        _print_rate(evaluation, key)
    for group_name, verdict_counts in evaluation.get("verdicts", {}).items():
        if any(verdict_counts.values()):
            print(f"Verdicts on {group_name} images: {_format_value(verdict_counts)}")
    for message in evaluation["notes"] + evaluation["failed_inputs"]:
        print(message, file=sys.stderr)


def print_study(study: dict[str, Any]) -> None:
    suffix = " (simulated)" if study["simulated"] else ""
    for split, table in study["tables"].items():
        print(
            f"{split.capitalize()}{suffix}: mean ± standard deviation over the seeds; "
            "* marks a significant difference from the default"
        )
        metric_names = list(dict.fromkeys(name for row in table.values() for name in row))
        headers = [name.removeprefix("class: ")[:14] for name in metric_names]
        _print_table_row(headers, 15, "variant")
        for variant, row in table.items():
            _print_table_row([_format_study_cell(row.get(name)) for name in metric_names], 15, variant)


def print_run_and_exit(summary: RunSummary, output_directory: Path) -> NoReturn:
    for result in summary.failures[:_MAX_LISTED_ITEMS]:
        print(f"{result.image}: {result.reason}", file=sys.stderr)
    verdicts = ", ".join(f"{summary.verdicts[verdict]} {verdict}" for verdict in ("defect", "review", "pass", "error"))
    image_count = format_count(summary.images, "image")
    print(f"{image_count} in {summary.elapsed_seconds:.1f} s: {verdicts}. Results are in {output_directory}.")
    if summary.classified:
        print(summary.lot_summary_text)
        for path in summary.classified:
            print(f"Classified KLARF: {path}")
    _print_verdict_rates(summary.verdict_rates)
    if summary.wrong_model_warning:
        print(summary.wrong_model_warning, file=sys.stderr)
    raise typer.Exit(1 if summary.verdicts["error"] else 0)


def print_lots_and_exit(lot_report: dict[str, Any], output_directory: Path) -> NoReturn:
    for message in lot_report["failed_inputs"]:
        print(message, file=sys.stderr)
    for wafer in lot_report["wafers"]:
        parts = [f"{wafer['defects']:,} defects"]
        if wafer["area_cm2"]:
            parts.append(f"{wafer['density_per_cm2']:.3g} per cm2")
        if wafer["pattern"]:
            parts.append(f"perhaps {wafer['pattern']}" if wafer["pattern_unsure"] else wafer["pattern"])
        if wafer["excursion"]:
            parts.append("excursion")
        print(f"{wafer['lot']} {wafer['wafer']}: {', '.join(parts)}")
    print(f"Report: {output_directory / 'report.html'}")
    raise typer.Exit(1 if lot_report["failed_inputs"] else 0)


def _print_classification_metrics(metrics: dict[str, Any], thresholds: dict[str, Any]) -> None:
    rows = list(metrics["classes"].items())
    for average_name in ("macro", "weighted"):
        rows.append((f"({average_name})", metrics[average_name] | {"images": metrics["images"]}))
    _print_table_row(["images", "precision", "recall", "F1"], 10, "class")
    for row_name, row in rows:
        scores = [_format_metric(row[metric_name]) for metric_name in metrics["macro"]]
        _print_table_row([row["images"], *scores], 10, row_name)
    print(f"Accuracy: {metrics['accuracy']:.3f}")
    _print_rate(metrics, "automated")
    _print_rate(metrics, "errors", _format_error_limit(thresholds))


def _print_average_precisions(metrics: dict[str, Any]) -> None:
    rows = [(name, row["defects"], row["AP50"], row["AP50-95"]) for name, row in metrics["classes"].items()]
    rows.append(("(all)", metrics["defects"], metrics["mAP50"], metrics["mAP50-95"]))
    _print_table_row(["defects", "AP50", "AP50-95"], 8, "class")
    for row_name, defect_count, ap50, ap50_95 in rows:
        _print_table_row([defect_count, _format_metric(ap50), _format_metric(ap50_95)], 8, row_name)


def _print_call_rates(title: str, metrics: dict[str, Any]) -> None:
    line = (
        f"{title}: {metrics['missed_per_image']:.3f} missed defects and "
        f"{metrics['false_calls_per_image']:.3f} false calls per image"
    )
    if metrics["capture_rate"] is not None:
        line += f"; capture rate {metrics['capture_rate']:.1%}"
    print(line)


def _print_anomaly_metrics(metrics: dict[str, Any]) -> None:
    for level in ("image", "pixel"):
        row = metrics[f"by_{level}"]
        if row["AUROC"] is not None:
            print(f"{level.capitalize()} level: AUROC {row['AUROC']:.3f}, average precision {row['AP']:.3f}")


def _print_mask_metrics(metrics: dict[str, Any]) -> None:
    for metric_name in ("IoU", "Dice"):
        mean = _format_metric(metrics[metric_name]["per_image"])
        pooled = _format_metric(metrics[metric_name]["pooled"])
        print(f"{metric_name}: {mean} mean per defective image, {pooled} pooled over all pixels")
    for class_name, row in metrics.get("masks_by_class", {}).items():
        line = f"  {class_name} ({format_count(row['images'], 'image')}): IoU {row['IoU_any_class']:.3f}"
        if row["IoU"] is not None:
            line += f" ignoring the class, {row['IoU']:.3f} with the correct class"
        print(line)
    _print_rate(metrics, "defects_found")


def _print_rate(metrics: dict[str, Any], key: str, suffix: str = "") -> None:
    """Print the rate `metrics[key]` with its bound, unless it is absent or its denominator is 0."""
    from waferlens.metrics.verdicts import format_rate  # loads NumPy, which `--help` does not need

    rate = metrics.get(key)
    if rate and rate["of"]:
        print(f"{_RATE_TITLES[key]}: {format_rate(rate, is_higher_better=key in _HIGHER_IS_BETTER_KEYS)}{suffix}")


def _print_verdict_rates(verdict_rates: dict[str, str]) -> None:
    for title, text in verdict_rates.items():
        print(f"{title}: {text}")


def _print_table_row(cells: list[Any], cell_width: int, row_name: str) -> None:
    # The name is last, so that its length does not affect the alignment of the columns.
    print(*(f"{cell:>{cell_width}}" for cell in cells), f" {row_name}")


def _format_error_limit(thresholds: dict[str, Any]) -> str:
    text = f"; limit {thresholds['error_rate']:.1%}"
    return f"{text} (estimate)" if thresholds["error_rate_is_estimate"] else text


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _format_study_cell(cell: dict[str, Any] | None) -> str:
    if cell is None:
        return "-"
    text = f"{cell['mean']:.3f}"
    if cell["spread"] is not None:
        text += f" ± {cell['spread']:.3f}"
    return f"*{text}" if cell["beyond_noise"] else text


def _format_value(value: object) -> str:
    match value:
        case dict():
            return ", ".join(f"{key} {_format_value(child)}" for key, child in value.items()) or "none"
        case list():
            return ", ".join(map(_format_value, value)) or "none"
        case float():
            return f"{value:.6g}"
        case None:
            return "unknown"
        case _:
            return str(value)
