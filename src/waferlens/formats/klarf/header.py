"""Parsing the wafer header fields, which have the same meaning in the flat and nested syntaxes."""

from collections.abc import Mapping, Sequence

import numpy as np

from waferlens.core.arrays import Ints
from waferlens.formats.klarf.lot import FloatPair, WaferLayout
from waferlens.formats.klarf.tokens import Tokens

_MARK_SIDES_BY_ANGLE = {"0": "DOWN", "90": "LEFT", "180": "UP", "270": "RIGHT"}
_MAX_DIAMETER_MM = 2000  # a larger SampleSize is in the file's length unit
_UM_PER_MM = 1000


class WaferHeader:
    """`fields` maps each keyword to the token indices of its values."""

    def __init__(self, tokens: Tokens, fields: Mapping[str, Sequence[int]], um_per_unit: float) -> None:
        self._tokens = tokens
        self._fields = fields
        self._um_per_unit = um_per_unit

    def get_text(self, keyword: str, default: str = "") -> str:
        return " ".join(map(self._tokens.get_text, self._fields.get(keyword, ()))).strip() or default

    def parse_layout(self) -> WaferLayout:
        pitch = self._parse_length_pair("DIEPITCH")
        mark_location = self.get_text("ORIENTATIONMARKLOCATION", "DOWN").upper()
        return WaferLayout(
            pitch=pitch if pitch and min(pitch) > 0 else None,
            center=self._parse_length_pair("SAMPLECENTERLOCATION"),
            origin=self._parse_length_pair("DIEORIGIN") or (0, 0),
            diameter=self._parse_diameter(),
            mark_type=self.get_text("SAMPLEORIENTATIONMARKTYPE", "NOTCH").upper(),
            mark_side=_MARK_SIDES_BY_ANGLE.get(mark_location, mark_location),
            is_mirrored=self.get_text("COORDINATESMIRRORED").upper() in ("YES", "TRUE", "1"),
        )

    def _parse_length_pair(self, keyword: str) -> FloatPair | None:
        token_indices = self._fields.get(keyword)
        if not token_indices:
            return None
        lengths = self._tokens.parse_numbers(token_indices, keyword) * self._um_per_unit
        if len(lengths) != 2 or np.isnan(lengths).any():
            raise self._tokens.create_error(token_indices[0], f"{keyword} needs two numbers")
        return float(lengths[0]), float(lengths[1])

    def _parse_diameter(self) -> float | None:
        """SampleSize is a count and millimeters in the flat syntax, and nanometers and a zero in KLARF 1.8."""
        values = self._tokens.parse_numbers(self._fields.get("SAMPLESIZE", ()), "SampleSize")
        size = float(np.nan_to_num(values).max(initial=0))
        if size <= 1:
            return None
        if size <= _MAX_DIAMETER_MM:
            return size * _UM_PER_MM
        return size * self._um_per_unit


def parse_die_indices(tokens: Tokens, token_indices: Sequence[int] | Ints) -> Ints:
    """Parse the alternating x and y indices of a test plan into a dies x 2 array. Missing values become 0."""
    die_indices = tokens.parse_numbers(token_indices, "a die index", require_integers=True)
    return np.nan_to_num(die_indices).astype(np.int64).reshape(-1, 2)
