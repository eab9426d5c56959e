"""User-facing exceptions and their common messages."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WaferLensError(Exception):
    """Base class of all errors whose message is written for the user."""


class UsageError(WaferLensError):
    """The arguments or settings of a call are invalid."""


class InputError(WaferLensError):
    """One input could not be read. The other inputs can still be processed."""


def format_unknown_name(category: str, name: str, valid_names: Iterable[str]) -> str:
    """Return an error message for `name` that suggests the closest of `valid_names`, or lists all of them."""
    names = sorted(valid_names)
    close_matches = get_close_matches(name.lower(), names, n=1)
    hint = f"Did you mean '{close_matches[0]}'?" if close_matches else f"Choose from: {', '.join(names)}."
    return f"Unknown {category} '{name}'. {hint}"


def require_torch(purpose: str) -> None:
    """Raise a `UsageError` in an inspection-only installation, which has no PyTorch."""
    missing_packages = [name for name in ("torch", "torchvision", "timm") if find_spec(name) is None]
    if missing_packages:
        raise UsageError(
            f"{purpose} needs packages that are not installed: {', '.join(missing_packages)}. "
            "Install the full product by running `pip install .` in a clone of WaferLens."
        )
