"""Accuracy, speed, error rates and activation maps of the classifiers."""

import random
from collections import defaultdict
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.context import DEFAULT_MINUTES, Context, TrainedModel
from benchmarks.datasets import link_by_class, list_files, read_mask
from benchmarks.measurement import Table, format_count, format_median, format_score, measure_rates, time_call

_ARCHITECTURES = ("patches", "fast", "resnet50", "cnn")
_ERROR_RATES = (0.05, 0.15)
_PEAK_TOLERANCE = 10  # pixels


def measure_architectures(context: Context) -> Table:
    """Accuracy and speed of each classifier against ResNet-18 and a DINOv2 linear probe."""
    yield "Model", "Macro-F1 from 15 images per class", "From 40", "From all", "Training on all", "Images per second"
    from sklearn.metrics import f1_score

    from benchmarks.peers.networks import ResNetClassifier, predict_with_linear_probe

    data = context.get_data("wafer_optical")
    training_files, test_files = list_files(data / "train"), list_files(data / "test")
    for architecture in _ARCHITECTURES:
        models = [_train_classifier(context, architecture, count) for count in (15, 40, None)]
        scores = [format_score(model.evaluate(data)["macro"]["F1"]) for model in models]
        yield f"`{architecture}`", *scores, f"{models[-1].seconds:.0f} s", _measure_speed(models[-1], test_files)

    labels = [file.parent.name for file in test_files]
    peer = ResNetClassifier(sorted({file.parent.name for file in training_files}), pretrained=True)
    seconds = time_call(peer.fit, training_files, context.minutes or DEFAULT_MINUTES)
    score = f1_score(labels, peer.predict(test_files), average="macro")
    rates = measure_rates({"peer": partial(peer.predict, test_files)}, len(test_files))["peer"]
    yield "ResNet-18, fine-tuned in PyTorch", "", "", f"{score:.2f}", f"{seconds:.0f} s", format_median(rates)
    score = f1_score(labels, predict_with_linear_probe(training_files, test_files), average="macro")
    yield "DINOv2-small with a linear probe", "", "", f"{score:.2f}"


def measure_error_rates(context: Context) -> Table:
    """What the default classifier automates at a stated error rate, and how it treats an unseen class."""
    yield (
        "Training",
        "At 5%: automated",
        "Wrong",
        "At 15%: automated",
        "Wrong",
        "Unseen class to review: at 5%, at 15%",
        "As `unknown`",
    )
    data, tiles = context.get_data("wafer_optical"), context.get_data("magnetic_tile/images")
    for name, count in (("All images", None), ("40 per class", 40), ("15 per class", 15)):
        yield name, *_measure_automation(_train_classifier(context, "patches", count), data)
    yield "Magnetic tile", *_measure_automation(context.train_model("classify", tiles), tiles)

    files = sorted(data.glob("*/*/*"))
    for seed, unseen_class in enumerate(sorted({file.parent.name for file in files}), 1):
        known_files = [file for file in files if file.parent.name != unseen_class]
        unseen_files = [file for file in files if file.parent.name == unseen_class]
        dataset = context.cache_dataset(f"without_{unseen_class}", partial(_write_random_split, known_files, seed))
        model = context.train_model("classify", dataset, seed=seed, minutes=2)
        results_by_rate = [list(model.load(error_rate=rate).inspect_many(unseen_files)) for rate in _ERROR_RATES]
        review_shares = [np.mean([result.verdict == "review" for result in results]) for results in results_by_rate]
        unknown_share = np.mean([result.reason == "unknown" for result in results_by_rate[0]])
        yield (
            f"Without `{unseen_class}`",
            *_measure_automation(model, dataset),
            ", ".join(f"{share:.0%}" for share in review_shares),
            f"{unknown_share:.0%}",
        )


def measure_activation_maps(context: Context) -> Table:
    """The default classifier on the magnetic tiles, and how often its map peaks on the defect."""
    yield "Measure", "Figure"
    dataset = context.get_data("magnetic_tile")
    model = context.train_model("classify", dataset / "images")
    metrics = model.evaluate(dataset / "images")
    yield "Macro-F1", format_score(metrics["macro"]["F1"])
    yield "Defective images that pass", format_count(metrics["escapes"])

    hits_by_class = defaultdict(list)
    for result in model.load().inspect_many(dataset / "images" / "test"):
        image_path = Path(result.image)
        mask = read_mask(dataset, image_path)
        if not mask.any():
            continue
        distances = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        heat_map = result.heat_map()
        is_hit = heat_map is not None and heat_map.any() and distances.flat[heat_map.argmax()] <= _PEAK_TOLERANCE
        hits_by_class[image_path.parent.name].append(bool(is_hit))
    hits = [is_hit for class_hits in hits_by_class.values() for is_hit in class_hits]
    yield "Maps that peak on the defect", f"{np.mean(hits):.1%} of {len(hits)}"
    ranking = sorted((np.mean(class_hits), name) for name, class_hits in hits_by_class.items())
    yield "The worst and the best class", ", ".join(f"`{name}` {rate:.0%}" for rate, name in (ranking[0], ranking[-1]))


def _train_classifier(context: Context, architecture: str, images_per_class: int | None) -> TrainedModel:
    data = context.get_data("wafer_optical")
    if images_per_class:
        data = context.cache_dataset(f"optical_{images_per_class}", partial(_write_subset, data, images_per_class))
    return context.train_model("classify", data, arch=architecture)


def _write_subset(data: Path, images_per_class: int, output_directory: Path) -> None:
    for class_directory in sorted((data / "train").iterdir()):
        files = list_files(class_directory)
        link_by_class(random.Random(0).sample(files, min(images_per_class, len(files))), output_directory)


def _write_random_split(files: list[Path], seed: int, output_directory: Path) -> None:
    shuffled_files = files.copy()
    random.Random(seed).shuffle(shuffled_files)
    test_count = round(len(files) / 3)
    link_by_class(shuffled_files[:test_count], output_directory / "test")
    link_by_class(shuffled_files[test_count:], output_directory / "train")


def _measure_speed(trained_model: TrainedModel, files: list[Path]) -> str:
    model = trained_model.load()
    list(model.inspect_many(files[:4]))  # compiles the engine
    return format_median(measure_rates({"model": lambda: list(model.inspect_many(files))}, len(files))["model"])


def _measure_automation(model: TrainedModel, data: Path) -> list[str]:
    cells = []
    for error_rate in _ERROR_RATES:
        metrics = model.evaluate(data, error_rate=error_rate)
        errors = metrics["errors"]
        cells.append(f"{metrics['automated']['rate']:.0%}")
        cells.append(f"{format_count(errors)}, {errors['rate']:.1%}" if errors["of"] else "")
    return cells
