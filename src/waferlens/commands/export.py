"""`export`: writes a model's network as a plain ONNX file, with a description of its input and outputs."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from waferlens.core.errors import UsageError, WaferLensError
from waferlens.formats.files import get_suffix
from waferlens.formats.storage import create_output_directory, write_atomically
from waferlens.inference.card import ModelCard, Preprocessing
from waferlens.inference.engine import CpuEngine
from waferlens.inference.features import NOVELTY_OUTPUT, SCENE_OUTPUT
from waferlens.inference.model_directory import CONTEXT_GRAPH_FILE, GRAPH_FILES
from waferlens.predictors.ensemble import ENSEMBLE_ARCH
from waferlens.predictors.loading import load_model
from waferlens.predictors.model import Model
from waferlens.tasks.registry import get_task_spec

_TEST_INPUT_SIDE = 224  # a multiple of every network's stride


def export(model: Model | str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    """Write the f32 network to the `.onnx` file `out`, and its description to a `.json` file beside it.

    A detector's context branch is written beside them too, as a `.context.onnx` file.
    """
    model = load_model(model)
    onnx_path = Path(out)
    if model.card.arch == ENSEMBLE_ARCH:
        members_directory = model.model_directory.path / "members"
        raise UsageError(f"An ensemble has no single network to export. Export each model in {members_directory}.")
    if get_suffix(onnx_path) != ".onnx":
        raise UsageError(f"The output file {onnx_path} must end in .onnx.")

    description = json.dumps(_describe_model(model.card), indent=1, ensure_ascii=False)
    contents = {onnx_path.with_suffix(".json"): description.encode(), onnx_path: _extract_graph(model, description)}
    if model.card.context:
        contents[onnx_path.with_suffix(".context.onnx")] = model.model_directory.read_file(CONTEXT_GRAPH_FILE)
    create_output_directory(onnx_path.parent, [path.name for path in contents], overwrite)
    for path, content in contents.items():
        write_atomically(path, content)
    return onnx_path


def _extract_graph(model: Model, description: str) -> bytes:
    import onnx

    graph = onnx.load_from_string(model.model_directory.read_file(GRAPH_FILES["f32"]))
    # The other outputs serve the pass rule and the quality gate, which the export leaves out.
    output_names = [output.name for output in graph.graph.output if output.name not in (NOVELTY_OUTPUT, SCENE_OUTPUT)]
    graph = onnx.utils.Extractor(graph).extract_model([graph.graph.input[0].name], output_names)
    onnx.helper.set_model_props(graph, {"waferlens": description})
    onnx.checker.check_model(graph)
    content = bytes(graph.SerializeToString())
    _check_outputs_match(model, CpuEngine(content, "f32", 1), len(output_names))
    return content


def _describe_model(card: ModelCard) -> dict[str, Any]:
    return {
        "input": f"image: float32, 1 x {card.preprocessing.input_channel_count} x height x width",
        "steps": _describe_preprocessing(card.preprocessing),
        "outputs": get_task_spec(card.task).describe_outputs(card),
        "left_out": "Tiling, the merging of boxes, the pass rule and the quality gate. The escape rate needs them.",
        **card.model_dump(mode="json", include={"task", "arch", "classes", "preprocessing", "network", "thresholds"}),
    }


def _describe_preprocessing(preprocessing: Preprocessing) -> list[str]:
    input_size = preprocessing.fit
    if preprocessing.die_map and input_size:
        return [
            "Give each die one pixel: 0 off the wafer, 128 for a passing die and 255 for a failing die.",
            f"Crop to the wafer, and resize to {input_size.side} x {input_size.side} by area interpolation.",
            "Map 0 to -1 and 255 to 1.",
        ]
    color_step = "Keep the red, green and blue channels." if preprocessing.channels == 3 else "Convert to greyscale."
    if input_size and input_size.square:
        resize_step = f"Resize to {input_size.side} x {input_size.side}."
    else:
        resize_step = f"Resize by a factor of {preprocessing.scale:.6g}."
    if input_size:
        rounding_step = f"In the resize, round the sides to multiples of {input_size.step}."
    else:
        rounding_step = "Pad the sides to multiples of 32, by repeating the last row and column."
    steps = [
        f"Crop off any data bar. {color_step}",
        resize_step,
        "Use area interpolation to downscale, and linear interpolation to upscale.",
        "Let low and high be the 5th and 95th percentile. If high equals low or the maximum, use the minimum and the "
        "maximum instead. Otherwise widen them about their midpoint to a span of at least "
        "min((maximum - minimum) / 2, high).",
        "Map low to -1 and high to 1, without clipping.",
        rounding_step,
    ]
    if preprocessing.references:
        steps.append(
            "Add the aligned greyscale reference as the last channel, matched in brightness and mapped in the same way."
        )
    return steps


def _check_outputs_match(model: Model, exported_engine: CpuEngine, output_count: int) -> None:
    preprocessing = model.card.preprocessing
    input_size = preprocessing.fit
    side = input_size.side if input_size and input_size.square else _TEST_INPUT_SIDE
    tile = np.random.default_rng(0).uniform(-1, 1, (preprocessing.input_channel_count, side, side)).astype(np.float32)
    model_engine = model.get_engine(model.settings.model_copy(update={"precision": "f32"}), use_all_threads=True)
    output_pairs = zip(model_engine(tile)[:output_count], exported_engine(tile), strict=True)
    if not all(np.allclose(expected, actual, rtol=1e-3, atol=1e-3) for expected, actual in output_pairs):
        raise WaferLensError("The exported graph's outputs differ from the model's, so nothing was written.")
