"""Reader for TOML settings files."""

import tomllib
from pathlib import Path
from typing import Any

from waferlens.core.errors import InputError, UsageError
from waferlens.core.settings import PATH_SETTINGS, to_list
from waferlens.formats.files import read_text


def load_settings(config: str | Path | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge the TOML file `config` with `overrides`, whose values take precedence unless they are None."""
    file_settings = _read_settings_file(config) if config else {}
    return file_settings | {name: value for name, value in overrides.items() if value is not None}


def _read_settings_file(config: str | Path) -> dict[str, Any]:
    """Relative paths in the file are resolved against the file's directory."""
    config_path = Path(config)
    try:
        settings = tomllib.loads(read_text(config_path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{config} is not valid TOML (expected lines such as `name = value`): {error}") from None
    except InputError as error:
        raise UsageError(str(error)) from None
    for name in settings.keys() & PATH_SETTINGS:
        paths = [config_path.parent / str(value) for value in to_list(settings[name])]
        settings[name] = paths if isinstance(settings[name], list) else paths[0]
    return settings
