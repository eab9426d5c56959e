"""Columns and rows of `defects.csv`: one row per accepted defect of an image, or per defect of a KLARF file."""

from dataclasses import astuple, dataclass, fields

from waferlens.core.result import Defect, Result

DEFECTS_FILE = "defects.csv"

_BOX_COLUMNS = ("x1", "y1", "x2", "y2", "width_px", "height_px", "width_nm", "height_nm")
_MEASUREMENT_COLUMNS = (
    "centroid_x", "centroid_y", "area_px", "perimeter_px", "length_px", "defect_width_px", "aspect_ratio",
    "orientation_deg", "contrast", "area_nm2", "perimeter_nm", "length_nm", "defect_width_nm",
)  # fmt: skip
_GEOMETRY_COLUMNS = (*_BOX_COLUMNS, *_MEASUREMENT_COLUMNS)
_IMAGE_COLUMNS = ("image", "page", "verdict", "label", "score", "unsure", *_GEOMETRY_COLUMNS, "coverage")
_SITE_COLUMNS = ("klarf", "lot", "wafer", "defect_id", "x_um", "y_um", "die_x", "die_y")


@dataclass(frozen=True, slots=True)
class ClassAssignment:
    """The class of a defect in the output KLARF file. The field names are column names."""

    class_number: int
    given_class: str | None  # the class that the input file had assigned
    disagrees: bool


_LOT_COLUMNS = (*_SITE_COLUMNS, "reason", *(field.name for field in fields(ClassAssignment)))


def get_defect_columns(with_lots: bool) -> tuple[str, ...]:
    return _IMAGE_COLUMNS + _LOT_COLUMNS if with_lots else _IMAGE_COLUMNS


def build_image_rows(result: Result, with_lots: bool) -> list[tuple[object, ...]]:
    image_cells = (result.image, result.page, result.verdict)
    coverage = result.coverage
    lot_cells = (None,) * len(_LOT_COLUMNS) if with_lots else ()
    rows: list[tuple[object, ...]] = []
    for defect in result.accepted_defects:
        geometry_cells = _build_geometry_cells(result, defect)
        rows.append((*image_cells, defect.label, defect.score, defect.unsure, *geometry_cells, coverage, *lot_cells))
    return rows


def build_site_row(result: Result, assignment: ClassAssignment) -> tuple[object, ...]:
    """The box and measurements are those of the highest-scoring accepted defect."""
    is_unsure = result.verdict == "review"
    image_cells = (result.image, result.page, result.verdict, result.label, result.score, is_unsure)
    defects = result.accepted_defects
    geometry_cells = _build_geometry_cells(result, defects[0]) if defects else (None,) * len(_GEOMETRY_COLUMNS)
    site_cells = [getattr(result.site, name) for name in _SITE_COLUMNS]
    return (*image_cells, *geometry_cells, result.coverage, *site_cells, result.reason, *astuple(assignment))


def _build_geometry_cells(result: Result, defect: Defect) -> tuple[object, ...]:
    x1, y1, x2, y2 = defect.box
    size_px = (round(x2 - x1, 2), round(y2 - y1, 2))
    size_nm = [round(side * result.pixel_size_nm, 2) if result.pixel_size_nm else None for side in size_px]
    if defect.measurements:
        centroid, *scalar_measurements = defect.measurements.to_dict().values()
        measurement_cells = (*centroid, *scalar_measurements)
    else:
        measurement_cells = (None,) * len(_MEASUREMENT_COLUMNS)
    return (*defect.box, *size_px, *size_nm, *measurement_cells)
