"""Typer declarations of the arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

# Typer reads these aliases at run time, so they cannot be `type` statements.

TaskArgument = Annotated[str, Argument(help="The type of model: detect, classify, segment, anomaly or signature.")]
DataArgument = Annotated[
    Path, Argument(help="The training data: labelled images, good images only (anomaly), KLARF files or die maps.")
]

# Settings and output
ConfigOption = Annotated[
    Path | None, Option(help="A TOML file with settings. Command-line options override it.", metavar="FILE")
]
ModelOutputOption = Annotated[Path, Option(help="The directory to write the model to.", metavar="MODEL")]
RunOutputOption = Annotated[
    Path, Option(help="The output directory for results.jsonl, defects.csv and report.html.", metavar="DIR")
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace existing output at --out.")]
ResumeOption = Annotated[bool, Option("--resume", help="Continue an interrupted run with the same --out.")]
JsonOption = Annotated[bool, Option("--json", help="Print all values as JSON instead of a text summary.")]
ReportOption = Annotated[bool, Option(help="Write report.html, or skip it.")]
HeatMapsOption = Annotated[bool, Option("--heat-maps", help="Also write the heat maps as image files.")]
MinScoreOption = Annotated[
    float | None,
    Option(help="Also list the candidates below the threshold down to this score, marked as not accepted."),
]
ClusterOption = Annotated[
    str | None, Option(help="Run on the Ray cluster at this address, such as head:6379 or auto.", metavar="ADDRESS")
]

# Images
PixelSizeOption = Annotated[
    str | None,
    Option(help="The size of one pixel, such as 12nm. Overrides the value in the image metadata.", metavar="LENGTH"),
]
DataBarHeightOption = Annotated[
    int | None,
    Option(
        help="The height in pixels of the data bar at the bottom of each image, which is not inspected; 0 for none. "
        "[default: the model's setting, or detected automatically]",
        metavar="ROWS",
    ),
]
ReferencesOption = Annotated[
    Path | None,
    Option(
        help="A directory of reference images of good dies, matched to the images by file name; "
        "or one reference image for all images.",
        metavar="DIR",
    ),
]

# KLARF files
KlarfImagesOption = Annotated[
    Path | None,
    Option(help="The directory with the images of the KLARF files. [default: next to each file]", metavar="DIR"),
]
ClassColumnOption = Annotated[
    str | None, Option(help="The KLARF column that contains the defect class. [default: CLASSNUMBER]", metavar="NAME")
]
PreviousOption = Annotated[
    list[Path] | None,
    Option(help="The KLARF file of an earlier layer, used to identify adders. Can be repeated.", metavar="KLARF"),
]
SignatureOption = Annotated[
    Path | None, Option(help="A signature model that classifies the defect pattern of each wafer.", metavar="MODEL")
]
LeadsOption = Annotated[
    Path | None,
    Option(help="A TOML file that lists the process steps to check for each wafer pattern.", metavar="FILE"),
]

# Training
ArchOption = Annotated[
    str | None,
    Option(
        help="The network architecture; the first one listed for each task is its default. "
        "detect: heatmap, yolov7-tiny, yolov7, yolov7-x, retinanet. "
        "classify: patches, fast, cnn, resnet50v2, resnet50, or a timm model name. segment: light, unet. "
        "anomaly: memory, autoencoder.",
        metavar="NAME",
    ),
]
BackboneOption = Annotated[
    str | None,
    Option(
        help="The pretrained network to start from: a timm model name, or a directory with its files.",
        metavar="NAME|DIR",
    ),
]
SeedOption = Annotated[int | None, Option(help="The random seed. [default: 0]")]
ErrorRateOption = Annotated[
    float | None,
    Option(
        help="For classifiers: the maximum fraction of wrong classes among the images that are classified without "
        "review. A lower value sends more images to review. [default: 0.05]"
    ),
]
