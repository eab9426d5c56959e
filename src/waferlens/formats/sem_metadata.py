"""Reading the pixel size and picture height from the metadata of Zeiss, FEI, JEOL and Hitachi microscopes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from waferlens.core.settings import parse_length_nm

_METADATA_ERRORS = (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError, AttributeError, OverflowError)
_ZEISS_REFERENCE_WIDTH = 1024  # the image width that `ap_pixel_size` refers to
_NM_PER_RESOLUTION_UNIT = {2: 25.4e6, 3: 1e7}  # by the TIFF tag ResolutionUnit: inch, centimeter
# Resolution tags with this pixel size (10,000 dpi) or larger give a print resolution, not the specimen's scale.
_MIN_PRINT_PIXEL_SIZE_NM = 2540
_MIN_PIXEL_SIZE_NM = 1e-4
_MAX_PIXEL_SIZE_NM = 1e7
_MAX_SIDECAR_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class SemCalibration:
    pixel_size_nm: float | None = None
    picture_height: int | None = None  # the number of rows above the data bar


def read_calibration(path: str, width: int, height: int, tags: Mapping[str, Any]) -> SemCalibration:
    """Read the TIFF `tags`, keyed by name, and the sidecar file of `path`. Missing or malformed values are None."""
    sidecar_text = read_sidecar_file(path)
    if not sidecar_text and not tags:
        return SemCalibration()
    pixel_size_nm = _find_first_valid_value(
        lambda: _parse_zeiss_pixel_size(tags["CZ_SEM"], width),
        lambda: _parse_fei_pixel_size(_get_fei_metadata(tags), width),
        lambda: _parse_jeol_pixel_size(sidecar_text, width),
        lambda: _parse_hitachi_pixel_size(sidecar_text or bytes(tags["XPComment"]).decode("utf-16-le"), width),
        lambda: _parse_resolution_pixel_size(tags),
        is_valid=lambda value: _MIN_PIXEL_SIZE_NM < value < _MAX_PIXEL_SIZE_NM,
    )
    picture_height = _find_first_valid_value(
        lambda: _parse_fei_picture_height(_get_fei_metadata(tags), width),
        lambda: height - int(_get_fei_metadata(tags)["PrivateFei"]["DatabarHeight"]),
        lambda: _parse_jeol_picture_height(sidecar_text, width),
        is_valid=lambda value: height / 2 <= value <= height,
    )
    return SemCalibration(
        None if pixel_size_nm is None else float(f"{pixel_size_nm:.7g}"),
        None if picture_height is None else round(picture_height),
    )


def read_sidecar_file(path: str) -> str:
    """Return the content of the `.txt` file with the same stem as `path`, or "" if there is none."""
    path_without_suffix = path.rpartition(".")[0]
    for suffix in (".txt", ".TXT"):
        try:
            with open(path_without_suffix + suffix, encoding="utf-8-sig", errors="replace") as file:
                return file.read(_MAX_SIDECAR_CHARACTERS)
        except OSError:
            continue
    return ""


def _find_first_valid_value(*parsers: Callable[[], float], is_valid: Callable[[float], bool]) -> float | None:
    for parser in parsers:
        try:
            value = parser()
        except _METADATA_ERRORS:
            continue
        if is_valid(value):
            return value
    return None


def _parse_zeiss_pixel_size(metadata: Mapping[str, Any], width: int) -> float:
    if "ap_image_pixel_size" in metadata:
        _, value, unit, *_ = metadata["ap_image_pixel_size"]
        return parse_length_nm(f"{value} {unit}")
    _, value, unit, *_ = metadata["ap_pixel_size"]
    return parse_length_nm(f"{value} {unit}") * _ZEISS_REFERENCE_WIDTH / width


def _get_fei_metadata(tags: Mapping[str, Any]) -> Any:
    return tags.get("FEI_HELIOS") or tags["FEI_SFEG"]


def _parse_fei_pixel_size(metadata: Mapping[str, Any], width: int) -> float:
    scan_width = float(metadata.get("Image", {}).get("ResolutionX") or width)
    return float(metadata["Scan"]["PixelWidth"]) * 1e9 * scan_width / width


def _parse_fei_picture_height(metadata: Mapping[str, Any], width: int) -> float:
    scan_width = float(metadata["Image"]["ResolutionX"])
    scan_height = float(metadata["Image"]["ResolutionY"])
    return scan_height * width / scan_width


def _get_jeol_value(text: str, key: str) -> str:
    return str(re.findall(rf"^\W*{key}[ \t]+(.*\S)", text, re.MULTILINE | re.IGNORECASE)[0])


def _parse_jeol_pixel_size(text: str, width: int) -> float:
    scan_width = float(_get_jeol_value(text, "CM_FULL_SIZE").split()[0]) if "CM_FULL_SIZE" in text.upper() else width
    scale_bar_nm = parse_length_nm(_get_jeol_value(text, "SM_MICRON_MARKER"))
    scale_bar_px = float(_get_jeol_value(text, "SM_MICRON_BAR"))
    return scale_bar_nm / scale_bar_px * scan_width / width


def _parse_jeol_picture_height(text: str, width: int) -> float:
    scan_width, scan_height, *_ = _get_jeol_value(text, "CM_FULL_SIZE").split()
    return float(scan_height) * width / float(scan_width)


def _parse_hitachi_pixel_size(text: str, width: int) -> float:
    size_match = re.search(r"^DataSize=(\d+)x", text, re.MULTILINE)
    scan_width = float(size_match[1] if size_match else width)
    scan_pixel_size_nm = float(re.findall(r"^PixelSize=(\S+)", text, re.MULTILINE)[0])
    return scan_pixel_size_nm * scan_width / width


def _parse_resolution_pixel_size(tags: Mapping[str, Any]) -> float:
    """Return 0, which is not a valid pixel size, for a print resolution."""
    pixel_count, unit_count = tags["XResolution"]
    description = str(tags.get("ImageDescription", ""))
    if description.startswith("ImageJ=") and (unit_match := re.search(r"^unit=(\S+)", description, re.MULTILINE)):
        unit = unit_match[1].replace("\\u00B5", "u")  # ImageJ escapes the micro sign
        return float(parse_length_nm(f"1{unit}") * unit_count / pixel_count)
    pixel_size_nm = float(_NM_PER_RESOLUTION_UNIT[tags["ResolutionUnit"]] * unit_count / pixel_count)
    return pixel_size_nm if pixel_size_nm < _MIN_PRINT_PIXEL_SIZE_NM else 0.0
