"""Exporting review results as corrected KLARF files, a training set or a decision log."""

import shutil
import tempfile
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Literal

from waferlens.core.errors import UsageError
from waferlens.core.settings import LotSettings
from waferlens.core.text import format_count
from waferlens.datasets.class_names import DEFAULT_CLEAN_NAME
from waferlens.formats.klarf.reading import read_klarf
from waferlens.formats.storage import write_atomically
from waferlens.formats.tables import encode_csv_header, encode_csv_rows
from waferlens.lots.klarf_classes import KlarfClassWriter
from waferlens.station.items import ReviewItem
from waferlens.station.station import Station
from waferlens.station.training_set import get_retraining_spec, write_training_set

ExportType = Literal["training_set", "klarf", "decisions"]

EXPORTS_DIRECTORY = "exports"

_DECISION_COLUMNS = ("item", "name", "lot", "time", "author", "label", "boxes", "undone")


def create_export(station: Station, export_type: ExportType) -> tuple[Path, list[str]]:
    """Atomically write a new directory under `exports`, and a ZIP archive of it.

    Returns the directory, and notes on any data that was skipped.
    """
    exports_directory = station.workspace / EXPORTS_DIRECTORY
    exports_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=exports_directory) as staging_directory:
        output_directory = Path(staging_directory, export_type)
        output_directory.mkdir()
        notes = []
        if export_type == "klarf":
            notes = _write_corrected_klarf_files(output_directory, station.items.list_reviewed_items())
        elif export_type == "training_set":
            spec = get_retraining_spec(station.primary_model)
            notes = write_training_set(output_directory, spec, station.list_reviewed_images(), DEFAULT_CLEAN_NAME)
        else:
            rows = (decision.values() for decision in station.decisions.get_history())
            content = encode_csv_header(_DECISION_COLUMNS) + encode_csv_rows(rows)
            (output_directory / "decisions.csv").write_bytes(content)
        export_name = f"{export_type}_{datetime.now():%Y%m%d_%H%M%S_%f}"
        archive_path = shutil.make_archive(str(Path(staging_directory, export_name)), "zip", output_directory)
        Path(archive_path).rename(exports_directory / f"{export_name}.zip")
        return output_directory.rename(exports_directory / export_name), notes


def get_classified_klarf_path(item: ReviewItem) -> Path | None:
    site = item.results[0].site
    if site and item.run_record and item.run_directory:
        return item.run_record.get_classified_path(item.run_directory, site.klarf)
    return None


def _write_corrected_klarf_files(output_directory: Path, reviewed_items: list[ReviewItem]) -> list[str]:
    """Write each classified KLARF file with its reviewed classes, and return notes on skipped decisions."""
    items_by_path: dict[Path, list[ReviewItem]] = defaultdict(list)
    skipped_count = 0
    for item in reviewed_items:
        if not item.results[0].site:
            continue
        path = get_classified_klarf_path(item)
        if path and path.exists():
            items_by_path[path].append(item)
        else:
            skipped_count += 1
    notes = []
    if skipped_count:
        notes.append(f"Skipped {format_count(skipped_count, 'decision')} of unfinished, deleted or overwritten runs.")
    if not items_by_path:
        raise UsageError(" ".join(notes) or "There is nothing to export: no KLARF defect has been reviewed yet.")

    for file_number, (path, items) in enumerate(items_by_path.items(), 1):
        output_path = output_directory / path.name
        if output_path.exists():  # another run has a KLARF file of the same name
            output_path = output_directory / f"klarf_{file_number}" / path.name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output_path, _encode_corrected_klarf(path, items))
    return notes


def _encode_corrected_klarf(path: Path, items: list[ReviewItem]) -> bytes:
    run_record = items[0].run_record
    assert run_record
    class_settings = {
        name: run_record.settings[name] for name in ("class_column", "class_numbers") if name in run_record.settings
    }
    class_writer = KlarfClassWriter(read_klarf(path), LotSettings.parse(class_settings | {"reclassify": True}), [])
    for item in items:
        site = item.results[0].site
        assert site
        assert item.reviewed_label
        class_writer.assign_class(site, item.reviewed_label)
    return class_writer.to_klarf_bytes()
