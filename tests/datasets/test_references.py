import numpy as np
import pytest
import tifffile

from tests.builders.scenes import save_image
from waferlens.core.errors import InputError
from waferlens.datasets.references import ReferenceFiles
from waferlens.formats.pages import Page


@pytest.fixture
def references(tmp_path):
    for name in ("w1/die.png", "w2/die.png", "w2/웨이퍼 7.BMP", "w2/._only.png", "w3/only.png"):
        save_image(tmp_path / name, np.zeros((8, 8), np.uint8))
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((2, 8, 8), np.uint8), photometric="minisblack")
    return ReferenceFiles(tmp_path)


@pytest.mark.parametrize(
    ("image", "expected"),
    [("lot/w2/die.png", "w2/die.png"), ("W1/DIE.tif", "w1/die.png"), ("only.jpg", "w3/only.png"),
     ("x/웨이퍼 7.png", "w2/웨이퍼 7.BMP")],
)  # fmt: skip
def test_reference_matches_by_relative_path_then_unique_stem(references, image, expected):
    assert references.find_page(Page(image)).path == str(references.path / expected)


def test_pages_match_by_index_and_single_page_matches_all(references):
    assert [references.find_page(Page(name, 1)).index for name in ("stack.tif", "only.tif")] == [1, 0]


def test_unmatched_image_raises_specific_error(references):
    for page, message in (
        (Page("w4/die.png"), "could be"),
        (Page("other.png"), "no reference"),
        (Page("stack.tif", 2), "no page 2"),
        (Page(str(references.path / "w1/die.png")), "its own reference"),
        (None, "an array"),
    ):
        with pytest.raises(InputError, match=message):
            references.find_page(page)
