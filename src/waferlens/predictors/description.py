"""The description of a predictor that reports display."""

from dataclasses import dataclass

from waferlens.core.settings import Record
from waferlens.inference.card import AnomalyThresholds, BoxThresholds, ClassThresholds, MaskThresholds, ModelCard
from waferlens.metrics.verdicts import format_rate
from waferlens.tasks.registry import get_task_spec


@dataclass(frozen=True)
class PredictorDescription:
    name: str
    classes: list[str]
    details: dict[str, str]
    verdict_rates: dict[str, str]  # see `describe_verdict_rates`
    simulated: bool = False  # trained on simulated images only
    classifies_images: bool = False  # assigns one class to each image
    measures_defects: bool = True


def describe_model(name: str, card: ModelCard, thresholds: Record) -> PredictorDescription:
    data = card.trained_on
    metrics = card.metrics
    image_noun = "simulated images" if data.simulated else "images"
    details = {"Trained on": f"{data.name}, {data.training_images:,} {image_noun}"}
    if card.preprocessing.references:
        details["Trained on"] += " with references"

    def format_validation_metric(metric_name: str, value: float | None) -> str:
        value_text = "-" if value is None else f"{value:.3f}"
        return f"{metric_name} {value_text} on {metrics['images']:,} {image_noun}"

    match thresholds:
        case BoxThresholds():
            details["Validation"] = format_validation_metric("mAP50", metrics["mAP50"])
            details["Defect from"] = ", ".join(f"{label} {value:.2f}" for label, value in thresholds.defect.items())
            details["Review from"] = f"{thresholds.review:.2f}"
        case MaskThresholds():
            details["Validation"] = format_validation_metric("IoU", metrics["IoU"]["per_image"])
            details["Defect from"] = f"{thresholds.defect:.4g}"
            details["Review from"] = f"{thresholds.review:.4g}"
        case ClassThresholds():
            details["Validation"] = format_validation_metric("macro-F1", metrics["macro"]["F1"])
            details["Error rate"] = f"at most {thresholds.error_rate:.1%} of the automated images"
            if thresholds.error_rate_is_estimate:
                details["Error rate"] += ", as an estimate"
        case AnomalyThresholds():
            details["False calls"] = (
                f"about {thresholds.false_call_rate:.1%} of good images, from {len(metrics['distances']):,} held out"
            )
            details["Defect from"] = "a score of 0.5"
    return PredictorDescription(
        name,
        card.classes,
        details,
        describe_verdict_rates(card),
        simulated=data.simulated,
        classifies_images=isinstance(thresholds, ClassThresholds),
        measures_defects=get_task_spec(card.task).gives_masks,
    )


def describe_verdict_rates(card: ModelCard) -> dict[str, str]:
    """Return the escape rate and the review share that validation measured, with their bounds."""
    metrics = card.current_metrics
    held_out = "simulated held-out" if card.trained_on.simulated else "held-out"
    pass_rule = card.pass_rule
    escapes = metrics.get("escapes")
    if isinstance(card.thresholds, ClassThresholds) and not card.thresholds.clean:
        escape_text = "none, because no class is clean and so no image passes"
    elif pass_rule and pass_rule.missing_defects:
        escape_text = (
            f"none, because no image passes until training has {pass_rule.missing_defects} more labelled defects"
        )
    elif not escapes or not escapes["of"]:
        escape_text = "unknown, because validation had no defective image"
    elif pass_rule:
        method = "set" if pass_rule.is_conformal else "extrapolated"
        escape_text = format_rate(escapes, f"distinct {held_out} defects")
        escape_text += f"; the threshold is {method} for {100 * pass_rule.escape_rate:g}% on average"
    else:
        escape_text = format_rate(escapes, f"defective {held_out} images")
    to_review = metrics.get("to_review")
    review_text = format_rate(to_review, f"{held_out} images") if to_review and to_review["of"] else "unknown"
    return {"Escape rate": escape_text, "Review share": review_text}
