"""`inspect` and `compare`: run a predictor on many images, and write the results to a directory."""

from pathlib import Path
from typing import Any

from waferlens.inference.inputs import Paths
from waferlens.predictors.comparer import Comparer
from waferlens.predictors.loading import Loadable, load_predictor
from waferlens.report.summary import RunSummary
from waferlens.runs.runner import RunOptions, run_inspection


def inspect(
    model: Loadable,
    inputs: Paths,
    out: str | Path,
    *,
    config: str | Path | None = None,
    references: str | Path | None = None,
    report: bool = True,
    heat_maps: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = True,
    cluster: str | None = None,
    **settings: Any,
) -> RunSummary:
    """Inspect images, directories and KLARF files.

    The results, masks, classified KLARF files and report are written to the directory `out`.
    """
    options = RunOptions(report, heat_maps, overwrite, resume, progress, cluster)
    predictor = load_predictor(model, config, settings, references)
    return run_inspection(predictor, inputs, Path(out), options, settings)


def compare(
    images: Paths,
    references: str | Path | None,
    out: str | Path,
    *,
    config: str | Path | None = None,
    report: bool = True,
    heat_maps: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> RunSummary:
    """Compare `images` with their reference images, and write the same files as `inspect`.

    `references` may be None for a KLARF file that lists its own reference images.
    """
    options = RunOptions(report, heat_maps, overwrite, resume, progress)
    comparer = Comparer(references, config, **settings)
    return run_inspection(comparer, images, Path(out), options, settings)
