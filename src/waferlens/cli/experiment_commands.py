"""The commands that preview, tune, combine and export models."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import waferlens
from waferlens.cli import output
from waferlens.cli.options import (
    ArchOption,
    BackboneOption,
    ClusterOption,
    ConfigOption,
    DataArgument,
    ModelOutputOption,
    OverwriteOption,
    ReferencesOption,
    ResumeOption,
    SeedOption,
    TaskArgument,
)

app = typer.Typer()


@app.command("preview")
def preview_augmentations(
    data: DataArgument,
    out: Annotated[Path, Option(help="The PNG file to write.", metavar="FILE")],
    task: Annotated[str, Option(help="The task whose augmentations to show: detect, classify or segment.")] = "detect",
    config: ConfigOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Show the effect of each augmentation on your images."""
    print(waferlens.preview(**locals()))


@app.command("study")
def run_study(
    file: Annotated[Path, Argument(help="A TOML file with the base settings and the settings to vary.")],
    out: Annotated[Path, Option(help="The output directory for the models, study.json and study.html.", metavar="DIR")],
    data: Annotated[Path | None, Option(help="The training data. Overrides `data` in the TOML file.")] = None,
    resume: ResumeOption = False,
    cluster: ClusterOption = None,
) -> None:
    """Compare training settings, one at a time, over several seeds."""
    output.print_study(waferlens.study(**locals()))


@app.command("tune")
def tune_model(
    task: TaskArgument,
    data: DataArgument,
    out: ModelOutputOption,
    arch: ArchOption = None,
    minutes: Annotated[
        float | None, Option(help="The time limit for the search and the final training together. [default: 30]")
    ] = None,
    epochs: Annotated[
        int | None, Option(help="Train each trial for this number of epochs instead of using a time limit.")
    ] = None,
    trials: Annotated[int, Option(help="The number of full-length trials that the search is divided into.")] = 12,
    seed: SeedOption = None,
    config: ConfigOption = None,
    references: ReferencesOption = None,
    backbone: BackboneOption = None,
    resume: ResumeOption = False,
    cluster: ClusterOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Search for the best settings, and train a model with them."""
    output.print_model_and_exit(waferlens.tune(**locals()))


@app.command("ensemble")
def create_ensemble(
    models: Annotated[
        list[Path],
        Argument(help="The detectors to combine; or a study directory, to use its best model for each class."),
    ],
    data: Annotated[Path, Argument(help="Labelled images, including some that none of the models was trained on.")],
    out: ModelOutputOption,
    method: Annotated[
        str | None,
        Option(help="How to merge overlapping boxes: fusion averages them, nms keeps the best. [default: fusion]"),
    ] = None,
    weight: Annotated[
        list[float] | None, Option(help="The weight of a model. Repeat it once per model, in order. [default: equal]")
    ] = None,
    flip: Annotated[
        list[str] | None, Option(help="Also inspect a mirrored copy of each image: horizontal, vertical or both.")
    ] = None,
    config: ConfigOption = None,
    references: ReferencesOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Combine several detectors into one model."""
    model = waferlens.ensemble(
        models,
        data,
        out,
        config=config,
        references=references,
        overwrite=overwrite,
        method=method,
        weights=weight,
        flips=flip,
    )
    output.print_model_and_exit(model)


@app.command("export")
def export_model(
    model: Annotated[Path, Argument(help="The model directory.")],
    out: Annotated[
        Path, Option(help="The .onnx file to write. A .json file that describes it is written too.", metavar="FILE")
    ],
    overwrite: OverwriteOption = False,
) -> None:
    """Export the network of a model as an ONNX file."""
    print(waferlens.export(**locals()))
