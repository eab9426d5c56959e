import pytest

from waferlens.core.reasons import Reason, ReasonCode, parse_reason_code

NUMERIC_PARAMETERS = dict.fromkeys(("pixel_size", "share", "count", "limit", "length", "coverage", "x", "y"), 0.5)
TEXT_PARAMETERS = dict.fromkeys(
    ("baseline", "differences", "trained_range", "label", "labels", "unit", "message"), "a, b"
)


@pytest.mark.parametrize("code", ReasonCode)
def test_parse_reason_code_inverts_formatting(code):
    assert parse_reason_code(str(Reason(code, **NUMERIC_PARAMETERS, **TEXT_PARAMETERS))) is code
