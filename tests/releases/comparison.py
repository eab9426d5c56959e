"""Compare current output with a release's stored output."""

import cv2
import numpy as np
import pytest

from tests.releases.archives import read_results

STABLE_REASONS = (None, "unsure", "unknown")
# Values are rounded when they are written, so a tolerance has to cover one step of that rounding.
DEFAULT_TOLERANCE = 0.002
TOLERANCES = {"box": 0.1, "peak": 1.0, "appearance": 0.02}
# One pixel at a mask's threshold changes the measurements of a small region.
MEASUREMENT_TOLERANCE = {"rel": 0.03, "abs": 0.1}
MAX_CHANGED_MASK_PIXELS = 2


def assert_matches(actual, expected, path=(), ignored_keys=()):
    """Assert that JSON value `actual` has all of `expected`. It may have more keys, and other wording in `reason`."""
    if path[-1:] == ("reason",) and expected not in STABLE_REASONS:
        assert actual and actual not in STABLE_REASONS, path
    elif isinstance(expected, dict):
        assert isinstance(actual, dict), path
        for key in expected.keys() - set(ignored_keys):
            assert key in actual, path
            assert_matches(actual[key], expected[key], (*path, key), ignored_keys)
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), path
        for index, expected_element in enumerate(expected):
            assert_matches(actual[index], expected_element, (*path, index), ignored_keys)
    elif isinstance(expected, float) and "measurements" in path:
        assert actual == pytest.approx(expected, **MEASUREMENT_TOLERANCE), path
    elif isinstance(expected, float):
        tolerance = next((TOLERANCES[key] for key in path if key in TOLERANCES), DEFAULT_TOLERANCE)
        assert actual == pytest.approx(expected, abs=tolerance), path
    else:
        assert actual == expected, path


def list_expected_results(actual_directory, expected_directory):
    """Return the stored results. Up to 0.5.0, the quality gate checked only the images that would pass.

    It now replaces the reason of a review, and rejects an anomaly that covers most of these very small images.
    """
    expected_results = read_results(expected_directory)
    for actual, expected in zip(read_results(actual_directory), expected_results, strict=True):
        is_rejected = (actual["reason"] or "").startswith("unlike the training images")
        if is_rejected and (
            expected["verdict"] == "review" or (expected["verdict"], expected["label"]) == ("defect", "anomaly")
        ):
            expected.update(verdict="review", reason=actual["reason"])
    return expected_results


def assert_runs_match(actual_directory, expected_directory):
    """Compare the results, the masks and any classified KLARF file of two runs."""
    expected_results = read_results(expected_directory)
    assert_matches(read_results(actual_directory), list_expected_results(actual_directory, expected_directory))
    for mask_name in (result["mask"] for result in expected_results if result["mask"]):
        actual_mask = cv2.imread(str(actual_directory / mask_name), cv2.IMREAD_UNCHANGED)
        expected_mask = cv2.imread(str(expected_directory / mask_name), cv2.IMREAD_UNCHANGED)
        assert np.count_nonzero(actual_mask != expected_mask) <= MAX_CHANGED_MASK_PIXELS, mask_name
    for klarf_path in expected_directory.glob("*.001"):
        assert (actual_directory / klarf_path.name).read_bytes() == klarf_path.read_bytes()
