"""A simulated lot: a KLARF file, and a multi-page TIFF for each wafer. Lengths are in micrometers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from waferlens.core.arrays import Array, Floats, Ints
from waferlens.core.concurrency import map_in_threads
from waferlens.core.progress import show_progress
from waferlens.formats.files import SIMULATED_PREFIX
from waferlens.formats.tables import encode_csv_header, encode_csv_rows

LOT_FILE = f"{SIMULATED_PREFIX}lot.001"
GROUND_TRUTH_FILE = f"{SIMULATED_PREFIX}truth.csv"

type DefectRenderer = Callable[[str, np.random.Generator], Array]

_WAFER_RADIUS = 150_000.0
_EDGE_EXCLUSION = 1500
_DIE_PITCH = np.array([7200.0, 8400.0])
_WAFER_CENTER = np.array([3100.0, 4700.0])  # relative to the origin of die (0, 0)
# The spatial pattern of each wafer, and the number of defects that it adds to the random defects and the repeaters.
_WAFER_PATTERNS = (("none", 0), ("scratch", 70), ("none", 10), ("edge ring", 420), ("local", 60), ("centre", 90))
_RANDOM_DEFECTS_PER_WAFER = 60
_REPEATERS_PER_WAFER = 12
_REPEATER_POSITION = (1830, 5120)  # within a die
_REPEATER_CLASS_INDEX = 2
_DEFECT_COLUMNS = "DEFECTID XREL YREL XINDEX YINDEX XSIZE YSIZE DEFECTAREA DSIZE CLASSNUMBER TEST IMAGECOUNT IMAGELIST"


@dataclass(frozen=True)
class _Wafer:
    id: str
    pattern: str
    positions: Floats  # (defects, 2), relative to the wafer center
    classes: Ints
    sizes: Floats


def write_lot(
    output_directory: Path,
    image_count: int,
    classes: Sequence[str],
    render_defect: DefectRenderer,
    seed: int,
    classified: bool,
    progress: bool,
) -> Path:
    """Write the lot and its ground truth, and return the path of the KLARF file.

    As after a review, only `image_count` defects have an image. The defect count is scaled up to exceed it.
    """
    rng = np.random.default_rng([seed, 1])
    dies = _list_dies()
    default_defect_count = sum(_RANDOM_DEFECTS_PER_WAFER + _REPEATERS_PER_WAFER + count for _, count in _WAFER_PATTERNS)
    density_factor = max(1, 1.15 * image_count / default_defect_count)
    wafers = [_generate_wafer(index, density_factor, len(classes), dies, rng) for index in range(len(_WAFER_PATTERNS))]
    defect_counts = [len(wafer.classes) for wafer in wafers]
    has_image_by_wafer = np.split(rng.permutation(sum(defect_counts)) < image_count, np.cumsum(defect_counts)[:-1])
    for stale_path in output_directory.glob(f"{SIMULATED_PREFIX}wafer_*.tif"):
        stale_path.unlink()

    klarf_lines = _format_header(["Unclassified", *classes])
    ground_truth_rows = []
    completed_count = 0
    with show_progress("Simulating", image_count, progress) as update_progress:
        for wafer, has_image in zip(wafers, has_image_by_wafer, strict=True):
            tiff_name = f"{SIMULATED_PREFIX}wafer_{wafer.id}.tif"
            imaged_rows = rng.permutation(np.flatnonzero(has_image)).tolist()  # in page order
            render_arguments = [
                (classes[wafer.classes[row]], np.random.default_rng([seed, int(wafer.id), row])) for row in imaged_rows
            ]
            if imaged_rows:
                with tifffile.TiffWriter(output_directory / tiff_name, bigtiff=len(imaged_rows) > 1000) as writer:
                    for pixels in map_in_threads(lambda arguments: render_defect(*arguments), render_arguments):
                        writer.write(pixels, metadata=None)
                        completed_count += 1
                        update_progress(completed_count)
            page_by_row = {row: page for page, row in enumerate(imaged_rows, start=1)}
            klarf_lines += _format_wafer(wafer, tiff_name, page_by_row, dies, classified)
            for defect_id, class_index in enumerate(wafer.classes, start=1):
                ground_truth_rows.append((wafer.id, defect_id, classes[class_index], wafer.pattern))

    csv_header = encode_csv_header(("wafer", "defect_id", "class", "pattern"))
    (output_directory / GROUND_TRUTH_FILE).write_bytes(csv_header + encode_csv_rows(ground_truth_rows))
    klarf_path = output_directory / LOT_FILE
    klarf_path.write_text("\n".join([*klarf_lines, "EndOfFile;", ""]))
    return klarf_path


def _list_dies() -> Ints:
    """Return the x and y indices, (dies, 2), of the dies that lie entirely inside the edge exclusion."""
    indices = np.mgrid[-25:25, -25:25].reshape(2, -1).T
    outer_corners = np.abs((indices + 0.5) * _DIE_PITCH - _WAFER_CENTER) + _DIE_PITCH / 2
    return np.asarray(indices[np.hypot(*outer_corners.T) < _WAFER_RADIUS - _EDGE_EXCLUSION])


def _compute_die_indices(positions: Floats) -> Floats:
    return np.asarray(np.floor((positions + _WAFER_CENTER) / _DIE_PITCH))


def _generate_wafer(
    wafer_index: int, density_factor: float, class_count: int, dies: Ints, rng: np.random.Generator
) -> _Wafer:
    pattern, default_pattern_count = _WAFER_PATTERNS[wafer_index]
    pattern_count = round(default_pattern_count * density_factor)
    # The repeater count is fixed, so its part of the scaling goes to the random defects.
    random_count = round(_RANDOM_DEFECTS_PER_WAFER * density_factor) + int(_REPEATERS_PER_WAFER * (density_factor - 1))

    die_origins = dies[rng.integers(len(dies), size=random_count + _REPEATERS_PER_WAFER)] * _DIE_PITCH - _WAFER_CENTER
    random_offsets = rng.random((random_count, 2)) * _DIE_PITCH
    repeater_offsets = rng.normal(_REPEATER_POSITION, 1.5, (_REPEATERS_PER_WAFER, 2))
    pattern_positions = _generate_pattern_positions(pattern, pattern_count, dies, rng)
    positions = np.concatenate([die_origins + np.concatenate([random_offsets, repeater_offsets]), pattern_positions])

    dominant_class = wafer_index % (class_count - 1)
    is_dominant = rng.random(pattern_count) < 0.85
    pattern_classes = np.where(is_dominant, dominant_class, rng.integers(class_count, size=pattern_count))
    random_classes = rng.integers(class_count, size=random_count)
    repeater_classes = np.full(_REPEATERS_PER_WAFER, _REPEATER_CLASS_INDEX)
    classes = np.concatenate([random_classes, repeater_classes, pattern_classes])

    order = np.lexsort(_compute_die_indices(positions).T)  # the scan order of an inspection tool
    sizes = rng.lognormal(-1, 0.6, len(order))
    return _Wafer(f"{wafer_index + 1:02}", pattern, positions[order], classes[order], sizes)


def _generate_pattern_positions(pattern: str, count: int, dies: Ints, rng: np.random.Generator) -> Floats:
    """Return the first `count` random candidates that lie in a die. Points are complex numbers, x + iy."""
    candidate_count = 40 * count
    rotation = np.exp(2j * np.pi * rng.random())
    curve_parameter = rng.uniform(-1, 1, candidate_count)
    jitter = rng.normal(size=candidate_count) + 1j * rng.normal(size=candidate_count)
    unit_points_by_pattern = {
        "none": np.sqrt(rng.random(candidate_count)) * np.exp(1j * np.pi * curve_parameter),
        "scratch": 0.55 * curve_parameter + 1j * (0.25 + 0.18 * curve_parameter**2) + 0.002 * jitter,
        "edge ring": rng.uniform(0.91, 1, candidate_count) * np.exp(1j * np.pi * curve_parameter),
        "local": 0.5 + 0.06 * jitter,
        "centre": 0.09 * jitter,
    }
    points = _WAFER_RADIUS * rotation * unit_points_by_pattern[pattern]
    positions = np.column_stack([points.real, points.imag])
    is_in_die = np.isin(_compute_die_indices(positions) @ (1, 1j), dies @ (1, 1j))
    return positions[is_in_die][:count]


def _format_header(class_names: list[str]) -> list[str]:
    class_lookup = "".join(f'\n {number} "{name}"' for number, name in enumerate(class_names))
    return [
        "FileVersion 1 2;",
        "FileTimestamp 01-01-2027 08:00:00;",
        'InspectionStationID "WaferLens" "simulator" "1";',
        "SampleType WAFER;",
        "ResultTimestamp 01-01-2027 08:00:00;",
        'LotID "SIMULATED";',
        "SampleSize 1 300;",
        'SetupID "simulated" 01-01-2027 08:00:00;',
        'StepID "M1_ETCH";',
        "SampleOrientationMarkType NOTCH;",
        "OrientationMarkLocation DOWN;",
        "DiePitch {:.1f} {:.1f};".format(*_DIE_PITCH),
        "DieOrigin 0.0 0.0;",
        f"ClassLookup {len(class_names)}{class_lookup};",
    ]


def _format_wafer(
    wafer: _Wafer, tiff_name: str, page_by_row: dict[int, int], dies: Ints, classified: bool
) -> list[str]:
    die_indices, die_offsets = np.divmod(wafer.positions + _WAFER_CENTER, _DIE_PITCH)
    defects = zip(die_offsets.tolist(), die_indices.tolist(), wafer.sizes.tolist(), strict=True)
    records = []
    for row, ((x, y), (die_x, die_y), size) in enumerate(defects):
        has_image = row in page_by_row
        class_number = wafer.classes[row] + 1 if classified and has_image else 0
        position_fields = f"{x:.3f} {y:.3f} {die_x:.0f} {die_y:.0f}"
        size_fields = f"{size:.3f} {size:.3f} {size**2:.4f} {size:.3f}"
        image_fields = f"1 1 {page_by_row[row]} 0" if has_image else "0 0"
        records.append(f"\n {row + 1} {position_fields} {size_fields} {class_number} 1 {image_fields}")

    test_plan = "".join(f"\n {die_x} {die_y}" for die_x, die_y in dies.tolist())
    inspected_area = len(dies) * _DIE_PITCH.prod()
    defects_per_cm2 = len(records) / inspected_area * 1e8
    defective_die_count = len(np.unique(die_indices @ (1, 1j)))
    lines = [
        f'WaferID "{wafer.id}";',
        f"Slot {int(wafer.id)};",
        "SampleCenterLocation {:.1f} {:.1f};".format(*_WAFER_CENTER),
    ]
    if page_by_row:
        lines.append(f"TiffFileName {tiff_name};")
    return [
        *lines,
        "InspectionTest 1;",
        f"SampleTestPlan {len(dies)}{test_plan};",
        f"AreaPerTest {inspected_area:.6e};",
        f"DefectRecordSpec {len(_DEFECT_COLUMNS.split())} {_DEFECT_COLUMNS};",
        f"DefectList{''.join(records)};",
        "SummarySpec 5 TESTNO NDEFECT DEFDENSITY NDIE NDEFDIE;",
        f"SummaryList\n 1 {len(records)} {defects_per_cm2:.6f} {len(dies)} {defective_die_count};",
    ]
