"""KLARF reading, lot reports, lot inspection and wafer signatures."""

import shutil
import statistics
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import tifffile

import waferlens
from benchmarks.context import Context
from benchmarks.measurement import NOT_RUN, Table, format_median, format_score, measure_rates, run_waferlens, time_call
from waferlens.core.arrays import Array
from waferlens.formats.klarf.reading import read_klarf
from waferlens.simulation import wafer_defects
from waferlens.simulation.lot import write_lot

_COLUMNS = "DEFECTID XREL YREL XINDEX YINDEX XSIZE YSIZE DEFECTAREA DSIZE CLASSNUMBER TEST CLUSTERNUMBER ROUGHBINNUMBER"
_KLARF_1_2 = """FileVersion 1 2;
FileTimestamp 01-01-27 08:00:00;
InspectionStationID "a" "b" "c";
SampleType WAFER;
ResultTimestamp 01-01-27 08:00:00;
LotID "SIMULATED";
SampleSize 1 300;
DeviceID "d";
SetupID "s" 01-01-27 08:00:00;
StepID "s";
SampleOrientationMarkType NOTCH;
OrientationMarkLocation DOWN;
DiePitch 5000 5000;
DieOrigin 0 0;
WaferID "01";
Slot 1;
SampleCenterLocation 0 0;
InspectionTest 1;
SampleTestPlan 1
 0 0;
AreaPerTest 7e10;
DefectRecordSpec 15 {columns} IMAGECOUNT IMAGELIST ;
DefectList
{rows};
SummarySpec 5
 TESTNO NDEFECT DEFDENSITY NDIE NDEFDIE ;
SummaryList
 1 1 1 1 1 ;
EndOfFile;
"""
_KLARF_1_8 = """Record FileRecord "1.8" {{ Record LotRecord "SIMULATED" {{ Field DiePitch 2 {{5000000, 5000000}}
Record WaferRecord "01" {{ List DefectList {{ Columns 14 {{ {columns}, ImageList IMAGEINFO }} Data 0 {{
{rows};
}} }} }} }} }}
EndOfFile;
"""


def measure_lots(context: Context) -> Table:
    """KLARF reading against klarf-reader, lot reports and inspection, and wafer signatures on WM-811K."""
    yield "Measure", "Figure"
    yield from _measure_klarf_reading(context)
    yield from _measure_report(context)
    yield from _measure_lot_inspection(context)
    data = context.get_data("wm811k")
    metrics = context.train_model("signature", data, minutes=10).evaluate(data)
    yield "Signatures on WM-811K: macro-F1", format_score(metrics["macro"]["F1"])
    yield (
        "Maps automated; wrong among them",
        f"{metrics['automated']['rate']:.0%}; {metrics['errors']['rate'] or 0:.1%}",
    )


def _measure_klarf_reading(context: Context) -> Table:
    defect_count, large_count = context.scale_count(200_000), context.scale_count(2_000_000)
    path = _write_klarf(context, defect_count, "1.2")
    workloads = {"waferlens": partial(read_klarf, path)}
    if find_spec("klarf_reader"):
        from klarf_reader.klarf import Klarf

        assert len(Klarf.load_from_file(path).wafers[0].defects) == len(read_klarf(path).wafers[0])
        workloads["peer"] = partial(Klarf.load_from_file, path)
    rates = {name: statistics.median(values) for name, values in measure_rates(workloads, 1, round_count=5).items()}
    yield f"Reading {defect_count:,} simulated defects, KLARF 1.2", f"{1 / rates['waferlens']:.2f} s"
    speedup = f"{rates['waferlens'] / rates['peer']:.1f} times" if "peer" in rates else NOT_RUN
    yield "Its speed against klarf-reader", speedup
    for version, count in (("1.2", large_count), ("1.8", defect_count), ("1.8", large_count)):
        path = _write_klarf(context, count, version)
        seconds = min(time_call(read_klarf, path) for _ in range(2))
        yield f"Reading {count:,} simulated defects, KLARF {version}", f"{seconds:.2f} s"


def _measure_report(context: Context) -> Table:
    from playwright.sync_api import sync_playwright

    defect_count = context.scale_count(200_000)
    report_path = context.create_scratch_directory() / "report.html"
    result = run_waferlens("report", _write_klarf(context, defect_count, "1.2"), "--out", report_path.parent)
    megabytes = report_path.stat().st_size / 1e6
    yield f"Writing the report of {defect_count:,} defects", f"{result.seconds:.1f} s, {megabytes:.1f} MB"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"]).new_page()
        load_seconds = time_call(page.goto, report_path.as_uri())
        click_seconds = time_call(page.click, "#map") + time_call(page.wait_for_selector, "#defect")
    yield "Opening it in Chromium; a click on its map", f"{load_seconds:.1f} s; {click_seconds:.1f} s"


def _measure_lot_inspection(context: Context) -> Table:
    patch_count = context.scale_count(10_000)
    patch_cache: dict[tuple[str, int], Array] = {}

    def render_patch(class_name: str, rng: np.random.Generator) -> Array:
        """Reuse 50 patches per class, which is enough for a timing and much faster to simulate."""
        key = (class_name, int(rng.integers(50)))
        if key not in patch_cache:
            patch_cache[key] = wafer_defects.generate_wafer_defect_image(class_name, 128, rng)[0]
        return patch_cache[key]

    lot_directory, png_directory = context.create_scratch_directory(), context.create_scratch_directory()
    klarf_path = write_lot(
        lot_directory, patch_count, wafer_defects.CLASSES, render_patch, seed=0, classified=False, progress=False
    )
    for tiff_path in lot_directory.glob("*.tif"):
        with tifffile.TiffFile(tiff_path) as tiff:
            for index, page in enumerate(tiff.pages):
                cv2.imwrite(str(png_directory / f"{tiff_path.stem}_{index}.png"), page.asarray())

    model, output_directory = context.train_default_detector().load(), context.create_scratch_directory()
    inspect_inputs = partial(waferlens.inspect, model, out=output_directory, overwrite=True, progress=False)
    workloads = {"PNG files": partial(inspect_inputs, png_directory), "a lot": partial(inspect_inputs, klarf_path)}
    for name, rates in measure_rates(workloads, patch_count, round_count=2).items():
        yield f"Inspecting {patch_count:,} simulated patches as {name}", f"{format_median(rates)} per second"


def _write_klarf(context: Context, defect_count: int, version: str) -> Path:
    """Write one wafer of uniformly distributed defects."""
    rng = np.random.default_rng(0)
    points = 149_000 * np.sqrt(rng.random(defect_count)) * np.exp(2j * np.pi * rng.random(defect_count))
    die_indices, offsets = np.divmod(np.column_stack([points.real, points.imag]), 5000)
    if version == "1.8":
        template, separator, row_format = _KLARF_1_8, ";\n", " %d %.0f %.0f %d %d 310 310 10010 321 %d 1 0 0 N"
        columns = ", ".join(f"int32 {name}" for name in _COLUMNS.split())
        offsets *= 1000  # micrometres to nanometres
    else:
        template, separator, row_format = _KLARF_1_2, "\n", " %d %.3f %.3f %d %d 1.310 1.440 1.886 1.947 %d 1 0 0 0 0"
        columns = _COLUMNS
    values = np.column_stack([np.arange(defect_count) + 1, offsets, die_indices, rng.integers(8, size=defect_count)])
    rows = separator.join(row_format % tuple(row) for row in values.tolist())
    path = context.create_scratch_directory() / "simulated_lot.001"
    path.write_text(template.format(columns=columns, rows=rows))
    return path
