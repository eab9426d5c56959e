"""Analyze the wafers of KLARF files, and collect the results in a `LotSummary`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from waferlens.core.errors import InputError, UsageError
from waferlens.core.settings import AnalysisSettings
from waferlens.datasets.lot_images import LotImages
from waferlens.datasets.samples import get_class_key
from waferlens.formats.files import expand_paths
from waferlens.formats.klarf.lot import Lot, Wafer
from waferlens.formats.klarf.reading import is_klarf, read_klarf
from waferlens.formats.storage import write_atomically
from waferlens.formats.tables import encode_csv_header, encode_csv_rows
from waferlens.lots.signatures import SignatureClassifier
from waferlens.lots.wafer_analysis import analyze_wafer, set_excursion_limits
from waferlens.lots.wafer_summary import LotSummary, SiteKey, WaferSummary


class LotAnalyzer:
    """Builds a `LotSummary` lot by lot. The constructor rejects invalid settings, before any image is inspected."""

    def __init__(self, settings: AnalysisSettings) -> None:
        if settings.leads and not settings.signature:
            raise UsageError("The setting leads needs a signature model. Set signature too, or remove leads.")
        self.lot_summary = LotSummary()
        self._settings = settings
        self._signature_classifier = (
            SignatureClassifier(settings.signature, settings.leads) if settings.signature else None
        )
        self._previous_wafers = _read_previous_wafers(list(settings.previous)) if settings.previous else {}

    def add_lot(self, lot: Lot, images: LotImages) -> None:
        wafer_summaries = [self._summarize_wafer(wafer, index) for index, wafer in enumerate(lot.wafers)]
        self.lot_summary.wafers += wafer_summaries
        if images.page_mismatch:
            self.lot_summary.notes.append(f"{images.page_mismatch}. Its images are left out of the report.")
            return
        self.lot_summary.notes += images.notes
        for page in images.pages:
            if page.site:
                self.lot_summary.pages.setdefault(page.site.key, page)

    def finalize_summary(self, table_path: Path, captions: Mapping[SiteKey, str]) -> LotSummary:
        """Set the excursion limits, and write the CSV table of wafers to `table_path`."""
        set_excursion_limits(self.lot_summary.wafers)
        self.lot_summary.captions = captions
        rows = [wafer_summary.to_csv_row() for wafer_summary in self.lot_summary.wafers]
        write_atomically(table_path, encode_csv_header(rows[0]) + encode_csv_rows(row.values() for row in rows))
        return self.lot_summary

    def _summarize_wafer(self, wafer: Wafer, wafer_index: int) -> WaferSummary:
        candidates = self._previous_wafers.get(_get_wafer_key(wafer), [])
        previous_inspections = [candidate for candidate in candidates if _is_same_lot(wafer.lot, candidate.lot)]
        wafer_summary = analyze_wafer(wafer, wafer_index, previous_inspections, self._settings)
        if self._signature_classifier:
            wafer_summary.signature = self._signature_classifier.classify_wafer(wafer)
        if self._previous_wafers and wafer_summary.adder_count is None:
            self.lot_summary.notes.append(
                f"Adders were not counted for wafer {wafer.id} of lot {wafer.lot}: "
                "it is not in the previous KLARF files, or some of its defects have no positions."
            )
        return wafer_summary


def list_klarf_files(inputs: list[str | Path], output_directory: Path | None = None) -> list[str]:
    files = expand_paths(inputs, is_klarf, output_directory)
    if not files:
        raise UsageError("No KLARF files were found.")
    return files


def _read_previous_wafers(inputs: list[str | Path]) -> dict[str, list[Wafer]]:
    wafers_by_key = defaultdict(list)
    try:
        for file in list_klarf_files(inputs):
            for wafer in read_klarf(file).wafers:
                wafers_by_key[_get_wafer_key(wafer)].append(wafer)
    except InputError as error:
        raise UsageError(f"previous: {error}") from None
    return wafers_by_key


def _get_wafer_key(wafer: Wafer) -> str:
    """Return the wafer id without leading zeros, because one tool writes 7 where another writes 07."""
    return get_class_key(wafer.id).lstrip("0")


def _is_same_lot(lot_id: str, previous_lot_id: str) -> bool:
    """A split lot appends a separator and a suffix to its parent's id: `A1.02` matches `A1`, but `A12` does not."""
    pattern = rf"{re.escape(get_class_key(previous_lot_id))}([._-].+)?"
    return bool(re.fullmatch(pattern, get_class_key(lot_id)))
