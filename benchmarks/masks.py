"""Accuracy and speed of the models that output masks: segmenters and anomaly models."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import waferlens
from benchmarks.context import DEFAULT_MINUTES, Context, TrainedModel
from benchmarks.datasets import get_few_label_miic, get_simulated_classes, get_simulated_cracks, list_files, read_mask
from benchmarks.measurement import NOT_RUN, Table, format_count, format_median, format_rate, format_score, measure_rates
from benchmarks.peers import measure_patchcore


def measure_segmentation(context: Context) -> Table:
    """Accuracy and speed of the segmenters against a ResNet-18 U-Net."""
    yield (
        "Data",
        "Model",
        "IoU per defective image",
        "Pooled IoU",
        "Defects found",
        "Escapes",
        "Clean images that pass",
        "Images per second",
    )
    tiles = context.get_data("magnetic_tile")
    for name, data in (
        ("MIIC", context.get_data("miic")),
        ("MIIC, 10 defective images", get_few_label_miic(context)),
        ("Magnetic tile", tiles),
    ):
        test_files = list_files(data / "images" / "test")
        segmenter = context.train_model("segment", data)
        rates = segmenter.measure_rates(test_files, context.create_scratch_directory())
        yield name, "`light`", *_evaluate_masks(segmenter, data), format_median(rates)
    full_width = context.train_model("segment", tiles, slim=False)
    rates = full_width.measure_rates(test_files, context.create_scratch_directory())
    yield "Magnetic tile", "`light`, `slim = false`", *_evaluate_masks(full_width, tiles), format_median(rates)
    classifier = context.train_model("classify", tiles / "images")
    yield "Magnetic tile", "Activation maps, from class labels", *_evaluate_masks(classifier, tiles, segmenter)
    yield "Magnetic tile", "ResNet-18 U-Net in PyTorch", *_evaluate_unet_peer(context, tiles, test_files)

    classes, cracks = get_simulated_classes(context), get_simulated_cracks(context)
    yield "Simulated classes", "`light`", *_evaluate_masks(context.train_model("segment", classes), classes)
    yield "Simulated classes", "`unet`", *_evaluate_masks(context.train_model("segment", classes, arch="unet"), classes)
    yield "Simulated fine cracks", "`light`", *_evaluate_masks(context.train_model("segment", cracks), cracks)


def measure_anomaly_models(context: Context) -> Table:
    """Accuracy and speed of the anomaly models against anomalib's PatchCore."""
    yield "Data", "Model", "Image AUROC", "Pixel AUROC", "Escapes", "Overkill", "Fitting", "Images per second"
    transistors, tiles = context.get_data("transistor"), context.get_data("magnetic_tile")
    yield "Transistor", "`memory`", *_evaluate_anomaly_model(context, transistors, transistors)
    yield "Transistor", "PatchCore", *_evaluate_patchcore(context, transistors)
    autoencoder_cells = _evaluate_anomaly_model(context, transistors, transistors, arch="autoencoder", epochs=12)
    yield "Transistor", "`autoencoder`, 12 epochs", *autoencoder_cells
    yield "Magnetic tile", "`memory`", *_evaluate_anomaly_model(context, tiles, tiles / "images")
    yield "Magnetic tile", "PatchCore", *_evaluate_patchcore(context, tiles / "images")
    cracks = get_simulated_cracks(context)
    yield "Simulated fine cracks", "`memory`", *_evaluate_anomaly_model(context, cracks, cracks / "images")


def _evaluate_masks(model: TrainedModel, data: Path, segmenter: TrainedModel | None = None) -> list[str]:
    """A classifier's maps are evaluated together with a `segmenter`, as in `waferlens evaluate CLASSIFIER MODEL`."""
    paths = [model.path, segmenter.path] if segmenter else [model.path]
    metrics = waferlens.evaluate(paths, data, progress=False)[0]
    return [
        format_score(metrics["IoU"]["per_image"]),
        format_score(metrics["IoU"]["pooled"]),
        f"{metrics['defects_found']['rate']:.0%}",
        format_count(metrics["escapes"]),
        f"{1 - metrics['overkill']['rate']:.0%}",
    ]


def _evaluate_unet_peer(context: Context, data: Path, test_files: list[Path]) -> list[str]:
    if not find_spec("segmentation_models_pytorch"):
        return [NOT_RUN]
    from benchmarks.peers.networks import UNetSegmenter

    peer = UNetSegmenter(pretrained=True)
    peer.fit(data, context.minutes or DEFAULT_MINUTES)
    ious, clean_passes = [], []
    for file, predicted_mask in zip(test_files, peer.predict(test_files), strict=True):
        mask = read_mask(data, file)
        if mask.any():
            ious.append((mask & predicted_mask).sum() / (mask | predicted_mask).sum())
        else:
            clean_passes.append(not predicted_mask.any())
    rates = measure_rates({"peer": partial(peer.predict, test_files)}, len(test_files))["peer"]
    return [f"{np.mean(ious):.2f}", "", "", "", f"{np.mean(clean_passes):.0%}", format_median(rates)]


def _evaluate_anomaly_model(context: Context, data: Path, image_root: Path, **settings: str | int) -> list[str]:
    """`image_root` is the directory of `data` that holds the images in `train` and `test`."""
    trained_model = context.train_model("anomaly", data, None, **settings)
    metrics = trained_model.evaluate(data)
    model, test_files = trained_model.load(), list_files(image_root / "test")
    list(model.inspect_many(test_files[:4]))  # compiles the engine
    rates = measure_rates({"model": lambda: list(model.inspect_many(test_files))}, len(test_files))["model"]
    return [
        format_score(metrics["by_image"]["AUROC"]),
        format_score(metrics["by_pixel"]["AUROC"]),
        format_count(metrics["escapes"]),
        format_count(metrics["overkill"]),
        f"{trained_model.seconds:.0f} s, {trained_model.peak_megabytes / 1000:.1f} GB",
        format_median(rates),
    ]


def _evaluate_patchcore(context: Context, image_root: Path) -> list[str]:
    from sklearn.metrics import roc_auc_score

    result = measure_patchcore(context, image_root / "test", image_root / "train" / "good")
    if result is None:
        return [NOT_RUN]
    is_defective = [Path(file).parent.name != "good" for file in result.scores]
    auroc = roc_auc_score(is_defective, list(result.scores.values()))
    return [format_score(auroc), "", "", "", f"{result.fitting_seconds:.0f} s", format_rate(result.images_per_second)]
