"""`report`: analyzes the wafers in KLARF files, and writes an HTML report with their maps."""

from pathlib import Path
from typing import Any

from waferlens.core.errors import InputError
from waferlens.core.settings import AnalysisSettings, to_list
from waferlens.datasets.lot_images import find_lot_images
from waferlens.formats.config import load_settings
from waferlens.formats.klarf.reading import read_klarf
from waferlens.formats.storage import create_output_directory
from waferlens.inference.inputs import Paths
from waferlens.lots.analysis import LotAnalyzer, list_klarf_files
from waferlens.runs.directory import REPORT_FILE, WAFERS_FILE


def report_lots(
    inputs: Paths, out: str | Path, *, config: str | Path | None = None, overwrite: bool = False, **settings: Any
) -> dict[str, Any]:
    """Write `out/report.html` and `out/wafers.csv` from KLARF files, and return the statistics of each wafer."""
    from waferlens.report.lot_report import write_lot_report

    analysis_settings = AnalysisSettings.parse(load_settings(config, settings))
    output_directory = Path(out)
    klarf_files = list_klarf_files(to_list(inputs), output_directory)
    analyzer = LotAnalyzer(analysis_settings)
    failures = []
    for klarf_file in klarf_files:
        try:
            lot = read_klarf(klarf_file)
            analyzer.add_lot(lot, find_lot_images(lot, analysis_settings))
        except InputError as error:
            failures.append(str(error))
    if len(failures) == len(klarf_files):
        raise InputError("\n".join(failures))

    create_output_directory(output_directory, (REPORT_FILE, WAFERS_FILE), overwrite)
    analyzer.lot_summary.notes += [f"Left out: {failure}" for failure in failures]
    lot_summary = analyzer.finalize_summary(output_directory / WAFERS_FILE, {})
    write_lot_report(output_directory / REPORT_FILE, lot_summary)
    return {"wafers": [wafer.to_dict() for wafer in analyzer.lot_summary.wafers], "failed_inputs": failures}
