"""The commands that inspect images, report on lots and run the server."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import waferlens
from waferlens.cli import output
from waferlens.cli.options import (
    ClassColumnOption,
    ClusterOption,
    ConfigOption,
    DataBarHeightOption,
    ErrorRateOption,
    HeatMapsOption,
    KlarfImagesOption,
    LeadsOption,
    MinScoreOption,
    OverwriteOption,
    PixelSizeOption,
    PreviousOption,
    ReferencesOption,
    ReportOption,
    ResumeOption,
    RunOutputOption,
    SignatureOption,
)

app = typer.Typer()


@app.command("inspect")
def inspect_images(
    model: Annotated[Path, Argument(help="A model directory or a recipe file.")],
    inputs: Annotated[
        list[Path], Argument(help="Images, multi-page TIFFs, KLARF files, or directories of them.", readable=False)
    ],
    out: RunOutputOption,
    config: ConfigOption = None,
    references: ReferencesOption = None,
    min_score: MinScoreOption = None,
    error_rate: ErrorRateOption = None,
    heat_maps: HeatMapsOption = False,
    pixel_size: PixelSizeOption = None,
    data_bar_height: DataBarHeightOption = None,
    images: KlarfImagesOption = None,
    class_column: ClassColumnOption = None,
    reclassify: Annotated[
        bool | None, Option("--reclassify", help="Also replace the classes that the KLARF file already assigns.")
    ] = None,
    previous: PreviousOption = None,
    signature: SignatureOption = None,
    leads: LeadsOption = None,
    report: ReportOption = True,
    resume: ResumeOption = False,
    cluster: ClusterOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Find, classify or outline the defects in images and lots."""
    output.print_run_and_exit(waferlens.inspect(**locals()), out)


@app.command("compare")
def compare_dies(
    images: Annotated[Path, Argument(help="An image, a directory of images, or a KLARF file.", readable=False)],
    out: RunOutputOption,
    references: Annotated[
        Path | None,
        Argument(help="An image of a good die; or a directory of such images, matched to the images by file name."),
    ] = None,
    config: ConfigOption = None,
    threshold: Annotated[
        float | None,
        Option(help="The minimum difference for a defect, in standard deviations of the noise. [default: about 6]"),
    ] = None,
    min_score: MinScoreOption = None,
    heat_maps: HeatMapsOption = False,
    pixel_size: PixelSizeOption = None,
    data_bar_height: DataBarHeightOption = None,
    report: ReportOption = True,
    resume: ResumeOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Find defects by die-to-die comparison, without training."""
    output.print_run_and_exit(waferlens.compare(**locals()), out)


@app.command("report")
def report_lots(
    inputs: Annotated[list[Path], Argument(help="KLARF files, or directories of them.")],
    out: Annotated[Path, Option(help="The output directory for report.html and wafers.csv.", metavar="DIR")],
    config: ConfigOption = None,
    images: KlarfImagesOption = None,
    class_column: ClassColumnOption = None,
    previous: PreviousOption = None,
    signature: SignatureOption = None,
    leads: LeadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write wafer maps and defect statistics for KLARF files."""
    output.print_lots_and_exit(waferlens.report_lots(**locals()), out)


@app.command("serve")
def run_server(
    workspace: Annotated[Path, Argument(help="A run directory, a directory of runs, or a new directory.")],
    model: Annotated[
        Path | None, Option(help="The initial model or recipe. [default: the one that the runs used]")
    ] = None,
    runs: Annotated[
        list[Path] | None,
        Option("--run", help="Also review this run directory outside the workspace. Can be repeated.", metavar="DIR"),
    ] = None,
    watch: Annotated[
        Path | None, Option(help="A hot folder: new files in it are inspected automatically.", metavar="DIR")
    ] = None,
    only_klarf: Annotated[
        bool, Option("--only-klarf", help="In the hot folder, inspect only the images that a KLARF file refers to.")
    ] = False,
    data: Annotated[
        Path | None, Option(help="Labelled images to use for retraining, in addition to the reviewed images.")
    ] = None,
    training: Annotated[Path | None, Option(help="A TOML file with settings for retraining.", metavar="FILE")] = None,
    config: ConfigOption = None,
    references: ReferencesOption = None,
    pixel_size: PixelSizeOption = None,
    data_bar_height: DataBarHeightOption = None,
    host: Annotated[
        str, Option(help="The address to listen on. An address that other computers can reach requires a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on.")] = 8765,
    token: Annotated[
        str | None,
        Option(
            help="The access token, at least 16 characters long. Prefer the environment variable WAFERLENS_TOKEN, "
            "because other users of this computer can see command lines."
        ),
    ] = None,
    queue: Annotated[
        int, Option(help="The maximum number of concurrent uploads. Further uploads get HTTP status 429.")
    ] = 32,
    upload_mb: Annotated[float, Option(help="The maximum size of one upload, in MB.")] = 100,
) -> None:
    """Run the review page, the HTTP API and a hot folder."""
    waferlens.serve(**locals())
