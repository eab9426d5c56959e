"""Recognize class and directory names that denote clean images, defective images or a batch."""

import re
import unicodedata
from functools import lru_cache

DEFAULT_CLEAN_NAME = "good"
# In order of preference, for KLARF files that have several class numbers for a passing defect.
CLEAN_NAMES = (
    "pass", "no defect", "good", "normal", "clean", "ok", "none",
    "passed", "okay", "no defects", "non defect", "non defective", "not defective", "defect free", "golden",
    "良品", "正常", "合格", "양품", "정상",
)  # fmt: skip
_DEFECTIVE_NAMES = (
    "fail", "fails", "failed", "failure", "failures", "bad", "ng", "nok", "not ok", "no good", "not good", "reject",
    "rejects", "rejected", "defect", "defects", "defective", "abnormal", "anomaly", "anomalies", "anomalous", "faulty",
    "不良", "不良品", "异常", "異常", "불량",
)  # fmt: skip
_ORDINAL_PREFIX = re.compile(r"^\d+[\W_]+")
_SEPARATORS = re.compile(r"[\W_]+")
_GENERIC_SUFFIX = re.compile(r"(?<=.)(images?|imgs?|samples?|dies?|chips?|parts?|wafers?)$")
_BATCH_NAME = re.compile(
    r"(lot|wafer|w|slot|die|site|batch|run|day|week|tool|chamber)([\W_]*[a-z]?\d+|[\W_]+[a-z])([\W_]*[a-z]?\d+)*"
    r"|[a-z]{0,3}\d{4,}([\W_]*[a-z]?\d+)*"  # a lot id or a date
)


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Return a comparison key: `01_No-Defect images` becomes `nodefect`."""
    key = unicodedata.normalize("NFKC", name).casefold().strip()
    key = _ORDINAL_PREFIX.sub("", key)
    key = _SEPARATORS.sub("", key)
    return _GENERIC_SUFFIX.sub("", key)


_CLEAN_KEYS = frozenset(map(normalize_name, CLEAN_NAMES))
_DEFECTIVE_KEYS = frozenset(map(normalize_name, _DEFECTIVE_NAMES))


def is_clean_name(name: str) -> bool:
    return normalize_name(name) in _CLEAN_KEYS


def is_defective_name(name: str) -> bool:
    return normalize_name(name) in _DEFECTIVE_KEYS


@lru_cache(1024)
def is_batch_name(name: str) -> bool:
    """Return whether a directory such as `lot_7`, `W03` or `2027-01-05` groups images by origin, not by class."""
    return bool(_BATCH_NAME.fullmatch(name.casefold().strip()))
