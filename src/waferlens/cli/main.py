"""The entry point, and the commands that simulate data and train, evaluate and describe models.

`waferlens` imports its public functions lazily, which keeps `--help` fast. A command that forwards `**locals()` must
have the same parameter names as the function that it calls, and must define no other local variable before the call.
"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import waferlens
from waferlens.cli import experiment_commands, output, run_commands
from waferlens.cli.options import (
    ArchOption,
    BackboneOption,
    ClassColumnOption,
    ConfigOption,
    DataArgument,
    DataBarHeightOption,
    ErrorRateOption,
    JsonOption,
    KlarfImagesOption,
    ModelOutputOption,
    OverwriteOption,
    PixelSizeOption,
    ReferencesOption,
    ResumeOption,
    SeedOption,
    TaskArgument,
)
from waferlens.core.errors import DISK_FULL_ERRNOS, UsageError, WaferLensError

_DEFAULT_DEMO_DIRECTORY = Path("waferlens-demo")

app = typer.Typer(
    help="Find, classify and measure defects in SEM and optical images of wafers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(run_commands.app)
app.add_typer(experiment_commands.app)


def _print_version_and_exit(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("waferlens"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version_and_exit, help="Print the version.")] = False,
) -> None:
    pass


@app.command("demo")
def run_demo(
    out: Annotated[
        Path, Option(help="The output directory for the model and the report.", metavar="DIR")
    ] = _DEFAULT_DEMO_DIRECTORY,
    minutes: Annotated[float, Option(help="The time limit for the whole demo.")] = 5,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    backbone: BackboneOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Train on simulated SEM images, classify a lot and report."""
    output.print_evaluation(waferlens.demo(**locals()))
    print(f"\nModel:  {out / 'model'}\nReport: {out / 'report.html'}")
    print(f"To review the results, run: waferlens serve {out} --data {out / 'simulated'}")


@app.command("train")
def train_model(
    task: TaskArgument,
    data: DataArgument,
    out: ModelOutputOption,
    arch: ArchOption = None,
    minutes: Annotated[float | None, Option(help="The time limit for the whole command. [default: 5]")] = None,
    epochs: Annotated[
        int | None,
        Option(help="Train for this number of epochs instead of using a time limit, for reproducible results."),
    ] = None,
    seed: SeedOption = None,
    config: ConfigOption = None,
    from_model: Annotated[
        Path | None, Option("--from", help="Start from the weights of this existing model.", metavar="MODEL")
    ] = None,
    references: ReferencesOption = None,
    backbone: BackboneOption = None,
    error_rate: ErrorRateOption = None,
    false_call_rate: Annotated[
        float | None,
        Option(help="For anomaly models: the fraction of good images that may be flagged. [default: 0.05]"),
    ] = None,
    clean: Annotated[
        list[str] | None,
        Option(
            help="The name of a class that contains good images. Can be repeated. "
            "[default: good, pass, ok, no defect and similar names]",
            metavar="CLASS",
        ),
    ] = None,
    class_column: ClassColumnOption = None,
    images: KlarfImagesOption = None,
    pixel_size: PixelSizeOption = None,
    data_bar_height: DataBarHeightOption = None,
    resume: ResumeOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Train a model on labelled images, or on good images only."""
    output.print_model_and_exit(waferlens.train(**locals()))


@app.command("evaluate")
def evaluate_models(
    models: Annotated[list[Path], Argument(help="One or more model directories or recipe files.")],
    data: Annotated[Path, Argument(help="Labelled images. If they have a test split, only that split is used.")],
    out: Annotated[
        Path | None, Option(help="The output directory for the metrics, the plots and an HTML report.", metavar="DIR")
    ] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    references: ReferencesOption = None,
    error_rate: ErrorRateOption = None,
    class_column: ClassColumnOption = None,
    images: KlarfImagesOption = None,
    pixel_size: PixelSizeOption = None,
    data_bar_height: DataBarHeightOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Measure the accuracy of models on labelled images."""
    # A single model yields a JSON object; a list of models yields a JSON array.
    model_or_models: Any = models[0] if len(models) == 1 else models
    result = waferlens.evaluate(
        model_or_models,
        data,
        out,
        config=config,
        references=references,
        error_rate=error_rate,
        class_column=class_column,
        images=images,
        pixel_size=pixel_size,
        data_bar_height=data_bar_height,
        overwrite=overwrite,
    )
    evaluations = result if isinstance(result, list) else [result]
    if as_json:
        output.print_json(result)
    else:
        for evaluation in evaluations:
            output.print_evaluation(evaluation)
    has_failures = any(evaluation["failed_inputs"] for evaluation in evaluations)
    raise typer.Exit(1 if has_failures else 0)


@app.command("info")
def describe_path(
    path: Annotated[Path, Argument(help="An image, a data set, a KLARF file, a model or a recipe.")],
    as_json: JsonOption = False,
) -> None:
    """Describe a file or a directory, and list its problems."""
    info = waferlens.info(path)
    if as_json:
        output.print_json(info)
    else:
        output.print_info(info)
    raise typer.Exit(1 if info["problems"] else 0)


@app.command("simulate")
def simulate_images(
    out: Annotated[Path, Option(help="The output directory for the images, labels and masks.", metavar="DIR")],
    kind: Annotated[
        str,
        Argument(
            help="The type of data: lines (with defect boxes), classes (one directory for each of six classes), "
            "pairs (with reference images) or lot (with a KLARF file)."
        ),
    ] = "lines",
    images: Annotated[int, Option(help="The number of images.")] = 300,
    size: Annotated[
        int | None, Option(help="The image width and height in pixels. [default: 384; 128 for classes and lot]")
    ] = None,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    classified: Annotated[
        bool, Option("--classified", help="For lot: write the true classes to the KLARF file, for use in training.")
    ] = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Generate simulated SEM images with labels."""
    print(waferlens.simulate(**locals()))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="waferlens")
    except (WaferLensError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
            print("Free some disk space and run the command again. Add --resume to keep its progress.", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
