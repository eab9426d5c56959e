import pytest

from waferlens import UsageError
from waferlens.core.settings import parse_length_nm
from waferlens.formats.config import load_settings
from waferlens.tasks.detect.settings import DetectSettings


@pytest.mark.parametrize(
    ("text", "expected"),
    [("12nm", 12), ("0.5 µm", 500), ("0.5μm", 500), (".5UM", 500), ("900.9 pm", 0.9009), ("1e-9m", 1), ("0,5um", 500)],
)
def test_parse_length_converts_to_nanometers(text, expected):
    assert parse_length_nm(text) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["12", "nm", "0nm", "-3nm", "3 inch", "1e999nm", "1,000nm"])
def test_parse_length_rejects_invalid_text(text):
    with pytest.raises(ValueError, match="such as 12nm"):
        parse_length_nm(text)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"minuts": 3}, "Did you mean 'minutes'"),
        ({"augment": {"flip_verticl": False}}, "Did you mean 'flip_vertical'"),
        ({"minutes": 0}, "minutes: Input should be greater than 0"),
        ({"minutes": float("nan")}, "minutes"),
        ({"minutes": 1, "epochs": 2}, "not both"),
        ({"pixel_size": 12}, "with a unit"),
    ],
)
def test_invalid_settings_error_names_cause(values, message):
    with pytest.raises(UsageError, match=message):
        DetectSettings.parse(values)


def test_arguments_override_settings_file(tmp_path):
    (tmp_path / "s.toml").write_bytes(b"\xef\xbb\xbfseed = 3\r\n\r\nminutes = 2\r\n")
    assert load_settings(tmp_path / "s.toml", {"seed": 4, "minutes": None}) == {"seed": 4, "minutes": 2}


def test_settings_file_syntax_error_names_line(tmp_path):
    (tmp_path / "s.toml").write_text("seed = 3\nminutes: 2\n")
    with pytest.raises(UsageError, match="line 2"):
        load_settings(tmp_path / "s.toml", {})
