"""Encoding and parsing of `results.jsonl`, which has one line per image."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from waferlens.core.errors import InputError
from waferlens.core.reasons import parse_reason_code
from waferlens.core.result import RESULT_FORMAT_VERSION, Defect, Measurements, Result, Site

RESULTS_FILE = "results.jsonl"

# Optional fields of Result that need no conversion from JSON.
_UNCONVERTED_FIELDS = (
    "reason", "label", "score", "width", "height", "pixel_size_nm", "mask", "probabilities", "appearance",
)  # fmt: skip


def encode_result_line(result: Result) -> bytes:
    text = json.dumps(result.to_dict(), ensure_ascii=False, allow_nan=False)
    # `backslashreplace` preserves file names that are not valid UTF-8.
    return text.encode(errors="backslashreplace") + b"\n"


def read_results(path: Path, start_offset: int = 0) -> Iterator[tuple[Result, bytes]]:
    """Yield each result and its line, from byte `start_offset`. The truncated last line of a killed run is skipped."""
    with path.open("rb") as file:
        file.seek(start_offset)
        for line in file:
            if not line.endswith(b"\n"):
                continue
            try:
                yield parse_result(json.loads(line)), line
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"{path}: the line starting {line[:60]!r} is not a result that this release can read ({error})"
                ) from None


def parse_result(values: dict[str, Any]) -> Result:
    format_version = values["format_version"]
    if format_version > RESULT_FORMAT_VERSION:
        raise ValueError(f"format_version {format_version} is newer than the supported {RESULT_FORMAT_VERSION}")
    reason = values.get("reason")
    site = values.get("site")
    reference = values.get("reference")
    return Result(
        values["image"],
        values["page"],
        values["verdict"],
        **{name: values.get(name) for name in _UNCONVERTED_FIELDS},
        inspected_box=_to_tuple(values["inspected_box"]),
        defects=list(map(_parse_defect, values["defects"])),
        reason_code=parse_reason_code(reason) if reason else None,
        site=Site(**site) if site else None,
        reference=(reference["image"], reference["page"]) if reference else None,
    )


def _parse_defect(values: dict[str, Any]) -> Defect:
    measurements = values.get("measurements")
    return Defect(
        values["label"],
        values["score"],
        _to_tuple(values["box"]),
        values["accepted"],
        values["unsure"],
        _to_tuple(values.get("peak")),
        _parse_measurements(measurements) if measurements else None,
    )


def _parse_measurements(values: dict[str, Any]) -> Measurements:
    return Measurements(**values | {"centroid": _to_tuple(values["centroid"])})


def _to_tuple(values: list[float] | None) -> Any:
    return tuple(values) if values else None
