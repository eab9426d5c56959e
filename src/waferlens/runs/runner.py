"""Runs a predictor on many inputs and writes the run directory, for `inspect` and `compare`."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from waferlens.core.errors import InputError, UsageError
from waferlens.core.progress import show_progress
from waferlens.core.result import Result
from waferlens.core.settings import LotSettings, to_list
from waferlens.datasets.lot_classes import read_assigned_classes
from waferlens.datasets.references import ReferenceFiles
from waferlens.formats.defect_table import build_image_rows, build_site_row, get_defect_columns
from waferlens.formats.files import NO_IMAGES_MESSAGE, deduplicate_paths, require_existing_paths
from waferlens.formats.klarf.reading import parse_klarf
from waferlens.formats.masks import HEAT_MAPS_DIRECTORY, MASKS_DIRECTORY
from waferlens.formats.storage import AppendOnlyFile, create_output_directory, lock_directory, write_atomically
from waferlens.formats.tables import encode_csv_header, encode_csv_rows
from waferlens.inference.inputs import InputList, Paths, list_inputs
from waferlens.lots.analysis import LotAnalyzer
from waferlens.lots.klarf_classes import (
    KlarfClassWriter,
    check_class_numbers,
    get_class_name,
    group_by_defect,
    merge_defect_results,
)
from waferlens.predictors.base import Predictor
from waferlens.report.summary import RunSummary
from waferlens.report.thumbnails import MAX_THUMBNAILS, compute_thumbnail_side
from waferlens.runs.directory import REPORT_FILE, RUN_FILES, WAFERS_FILE, RunDirectory, assign_output_names
from waferlens.runs.input_checksums import InputChecksums
from waferlens.runs.ray_executor import RayCluster
from waferlens.runs.record import RunRecord
from waferlens.runs.worker import InspectionWorker, WorkerOutput


@dataclass(frozen=True)
class RunOptions:
    write_report: bool
    write_heat_maps: bool
    overwrite: bool
    resume: bool
    show_progress: bool
    cluster: str | None = None


def run_inspection(
    predictor: Predictor[Any],
    inputs: Paths,
    output_directory: Path,
    options: RunOptions,
    setting_overrides: dict[str, Any],
) -> RunSummary:
    start_time = time.monotonic()
    settings = predictor.settings
    if options.resume and options.overwrite:
        raise UsageError("Give --resume or --overwrite, not both.")
    input_list = _list_run_inputs(predictor, inputs, output_directory)
    _check_options(predictor, input_list, options, setting_overrides)
    lot_analyzer = LotAnalyzer(settings) if input_list.lots else None
    record = _create_record(predictor, input_list, output_directory, options)
    cluster = RayCluster(options.cluster) if options.cluster else None

    output_files = [*RUN_FILES, *record.lots.values()]
    if input_list.lots:
        output_files.append(WAFERS_FILE)
    allow_existing = options.overwrite or (options.resume and RunRecord.read(output_directory) is not None)
    create_output_directory(output_directory, output_files, allow_existing)

    with lock_directory(output_directory):
        checksums = InputChecksums(predictor.references, predictor.needs_references)
        run_directory = RunDirectory(
            output_directory, record, input_list, checksums, predictor.identities, options.resume
        )
        klarf_writers = {
            klarf_file: KlarfClassWriter(lot_input.lot, settings, predictor.description.classes)
            for klarf_file, lot_input in input_list.lots.items()
        }
        thumbnail_side = _choose_thumbnail_side(input_list) if options.write_report else None
        worker = InspectionWorker(predictor, options.write_heat_maps, thumbnail_side)
        outputs = worker.inspect_pages(run_directory.iterate_remaining_pages(), cluster)
        with run_directory, closing(outputs):
            new_results = _store_outputs(outputs, run_directory, lot_analyzer)
            results = chain(run_directory.replay_results(settings), new_results)
            summary = _collect_results(results, input_list, klarf_writers, run_directory.defect_table, options)

        for klarf_file, klarf_writer in klarf_writers.items():
            lot_input = input_list.lots[klarf_file]
            classified_path = output_directory / record.lots[klarf_file]
            classified_path.parent.mkdir(exist_ok=True)
            content = klarf_writer.to_klarf_bytes()
            write_atomically(classified_path, content)
            defects_without_images = sum(len(wafer) - len(wafer.images) for wafer in lot_input.lot.wafers)
            summary.add_lot(classified_path, defects_without_images)
            if lot_analyzer and options.write_report:
                lot_analyzer.add_lot(parse_klarf(content, klarf_file), lot_input.images)
        summary.verdict_rates = predictor.description.verdict_rates
        summary.elapsed_seconds = time.monotonic() - start_time

        if options.write_report:
            from waferlens.report.inspection import write_inspection_report

            lot_summary = None
            if lot_analyzer:
                lot_summary = lot_analyzer.finalize_summary(output_directory / WAFERS_FILE, summary.captions)
            write_inspection_report(output_directory / REPORT_FILE, summary, predictor.description, lot_summary)
        record.model_copy(update={"finished": True}).write(output_directory)
    return summary


def _list_run_inputs(predictor: Predictor[Any], inputs: Paths, output_directory: Path) -> InputList:
    """List each input file once, and reject the KLARF files that have no class column to write to."""
    paths = to_list(inputs)
    require_existing_paths(paths)
    settings = predictor.settings
    input_list = list_inputs(paths, settings, predictor.reads_die_maps, predictor.references, output_directory)
    input_list.files = deduplicate_paths(input_list.files)
    input_list.lots = {path: input_list.lots[path] for path in input_list.files if path in input_list.lots}
    if not input_list.files:
        raise UsageError(NO_IMAGES_MESSAGE)
    for klarf_file, lot_input in list(input_list.lots.items()):
        try:
            for wafer in lot_input.lot.wafers:
                read_assigned_classes(wafer, settings, require_column=bool(wafer.images))
        except InputError as error:
            input_list.reject_lot(klarf_file, error)
    return input_list


def _check_options(
    predictor: Predictor[Any], input_list: InputList, options: RunOptions, setting_overrides: dict[str, Any]
) -> None:
    if options.write_heat_maps and not predictor.gives_masks:
        raise UsageError("A detector produces no heat maps; leave out --heat-maps.")
    if not input_list.has_klarf:
        predictor.create_pipeline({})  # raises if the predictor needs references and has none
        lot_settings = [name for name in LotSettings.model_fields if setting_overrides.get(name) is not None]
        if lot_settings:
            raise UsageError(
                f"The setting {lot_settings[0]} applies only to KLARF files, and the inputs contain none. Leave it out."
            )
    check_class_numbers(predictor.settings, predictor.description.classes)


def _create_record(
    predictor: Predictor[Any], input_list: InputList, output_directory: Path, options: RunOptions
) -> RunRecord:
    reserved_names = (*RUN_FILES, WAFERS_FILE, MASKS_DIRECTORY, HEAT_MAPS_DIRECTORY)
    return RunRecord(
        model=os.path.abspath(predictor.path) if predictor.path else None,
        identity=predictor.identity,
        directory=os.getcwd(),
        references=str(predictor.references.path) if isinstance(predictor.references, ReferenceFiles) else None,
        settings=predictor.settings.model_dump(exclude_defaults=True),
        heat_maps=options.write_heat_maps,
        lots=assign_output_names(input_list.lots, output_directory, reserved_names),
        lot_checksums=input_list.lot_checksums,
    )


def _choose_thumbnail_side(input_list: InputList) -> int | None:
    """Return None if the KLARF files have too many defects with images to give each a thumbnail."""
    defect_count = sum(len(wafer.images) for lot_input in input_list.lots.values() for wafer in lot_input.lot.wafers)
    return compute_thumbnail_side(defect_count) if defect_count <= MAX_THUMBNAILS else None


def _store_outputs(
    outputs: Iterator[WorkerOutput], run_directory: RunDirectory, lot_analyzer: LotAnalyzer | None
) -> Iterator[Result]:
    for output in outputs:
        site = output.result.site
        if lot_analyzer and output.thumbnail and site:
            lot_analyzer.lot_summary.thumbnails.setdefault(site.key, output.thumbnail)
        yield run_directory.append_result(output.result, output.encoded_maps)


def _collect_results(
    results: Iterator[Result],
    input_list: InputList,
    klarf_writers: dict[str, KlarfClassWriter],
    defect_table: AppendOnlyFile,
    options: RunOptions,
) -> RunSummary:
    """Consume `results`: summarize them, assign the KLARF classes and write `defect_table`."""
    summary = RunSummary()
    has_lots = bool(klarf_writers)
    completed_steps = 0
    previous_image = None
    with show_progress("Inspecting", max(input_list.progress_steps, 1), options.show_progress) as update_progress:
        defect_table.append(encode_csv_header(get_defect_columns(has_lots)))
        for defect_results in group_by_defect(results):
            for result in defect_results:
                summary.add_result(result)
                # Each image of a KLARF defect is one step, and so is any other file, whatever its page count.
                if result.site or result.image != previous_image:
                    completed_steps += 1
                previous_image = result.image
            first_result = defect_results[0]
            if site := first_result.site:
                merged_result = merge_defect_results(defect_results)
                assignment = klarf_writers[site.klarf].assign_class(site, get_class_name(merged_result))
                summary.add_defect(merged_result, assignment)
                defect_table.append(encode_csv_rows([build_site_row(merged_result, assignment)]))
            elif first_result.defects:
                defect_table.append(encode_csv_rows(build_image_rows(first_result, has_lots)))
            update_progress(completed_steps)
    return summary
