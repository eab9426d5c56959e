"""Classify the defect pattern of a wafer, and look up its leads: the process steps that commonly cause it."""

import re
from pathlib import Path

from waferlens.core.errors import UsageError
from waferlens.core.settings import to_list
from waferlens.datasets.dies import create_die_map
from waferlens.formats.config import load_settings
from waferlens.formats.klarf.lot import Wafer
from waferlens.lots.wafer_summary import WaferSignature
from waferlens.predictors.loading import load_model

_DEFAULT_LEADS_FILE = Path(__file__).with_name("leads.toml")
_PATTERN_ALIASES = {"center": "centre", "loc": "local", "edgeloc": "edgelocal", "doughnut": "donut"}


class SignatureClassifier:
    def __init__(self, model_path: str, leads_path: str | None) -> None:
        self._model = load_model(model_path, None, {"data_bar_height": 0})
        if not self._model.reads_die_maps:
            raise UsageError(f"{model_path} is not a signature model. Train one with `waferlens train signature`.")
        self._leads = _read_leads(_DEFAULT_LEADS_FILE) | _read_leads(leads_path)

    def classify_wafer(self, wafer: Wafer) -> WaferSignature | None:
        die_map = create_die_map(wafer)
        if die_map is None:
            return None
        result = self._model.inspect(die_map)
        if not result.label or not result.score:
            return None
        leads = self._leads.get(_get_pattern_key(result.label), [])
        return WaferSignature(result.label, result.score, is_confident=result.verdict != "review", leads=leads)


def _read_leads(path: str | Path | None) -> dict[str, list[str]]:
    leads = {}
    for pattern, value in load_settings(path, {}).items():
        steps = to_list(value)
        if not all(isinstance(step, str) for step in steps):
            raise UsageError(f'{path}: {pattern} must be a list of strings, such as ["CMP: a worn pad"].')
        leads[_get_pattern_key(pattern)] = steps
    return leads


def _get_pattern_key(pattern: str) -> str:
    key = re.sub(r"[\W_]", "", pattern.casefold())
    return _PATTERN_ALIASES.get(key, key)
