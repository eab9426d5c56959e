import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders.lots import CLASS_LOOKUP, create_defect_row, format_flat_klarf, format_nested_klarf
from tests.builders.scenes import write_text_file
from waferlens import InputError
from waferlens.formats.klarf import reading, tokens
from waferlens.formats.klarf.reading import is_klarf, parse_klarf, read_klarf
from waferlens.formats.klarf.writing import replace_class_numbers

SAMPLES_DIRECTORY = Path(__file__).parents[3] / "shared" / "data" / "klarf"
DEFECTS_BY_WAFER = {
    "01": [
        create_defect_row(3, -2600.5, -1000.5, 7, [2, (3, 31)]),
        create_defect_row(8, -2400.5, 70000),
        create_defect_row(9, 90000, 0, -1, [1]),
    ],
    "02": [],
    "03": [create_defect_row(1, 5, 6)],
}

COORDINATE_STRATEGY = st.integers(-140_000_000, 140_000_000).map(lambda length_nm: length_nm / 1000)
# x, y, class number, image pages
DEFECT_STRATEGY = st.tuples(
    COORDINATE_STRATEGY, COORDINATE_STRATEGY, st.integers(-2, 300), st.lists(st.integers(1, 50), max_size=3)
)
# start as a fraction of the text length, number of characters to delete, text to insert
CORRUPTION_STRATEGY = st.tuples(
    st.floats(0, 0.999), st.integers(0, 12), st.sampled_from(['"', ";", "{", "}", ",", " 5 ", "x", "", "-", "\xff"])
)

parametrize_syntaxes = pytest.mark.parametrize("format_klarf", [format_flat_klarf, format_nested_klarf])


def parse_lot(content):
    return parse_klarf(content if isinstance(content, bytes) else content.encode(), "lot.001")


def summarize_wafers(lot):
    return [
        (
            wafer.id,
            wafer.lot,
            wafer.defect_ids.tolist(),
            wafer.positions.round(2).tolist(),
            wafer.class_numbers.tolist(),
            wafer.images,
            wafer.class_lookup.names,
        )
        for wafer in lot.wafers
    ]


def randomize_whitespace_and_case(text, seed):
    """Quoted strings and file names stay unchanged."""
    rng = random.Random(seed)

    def randomize_token(match):
        token = match[0]
        if token.isspace():
            return rng.choice([" ", "\t", "\r\n", "\n\n  ", "   "])
        if token in ";{},":
            return rng.choice(["", " ", "\n"]) + token + rng.choice(["", " "])
        if '"' in token or ".tif" in token:
            return token
        return rng.choice([token.upper(), token.lower(), token])

    prefix = rng.choice(["", "\ufeff", "\n"])
    return prefix + re.sub(r'"[^"]*"|\s+|[;{},]|[^\s;{},]+', randomize_token, text)


@parametrize_syntaxes
def test_parses_header_images_signed_die_indices_and_centered_positions(format_klarf):
    first_wafer, empty_wafer, last_wafer = parse_lot(format_klarf(DEFECTS_BY_WAFER)).wafers
    assert np.allclose(first_wafer.positions, [[-2600.5, -1000.5], [-2400.5, 70000], [90000, 0]])
    assert first_wafer.die_indices[:2].tolist() == [[-1, -1], [0, 17]]
    assert first_wafer.defect_ids.tolist() == [3, 8, 9]
    assert len(empty_wafer) == 0
    assert (last_wafer.id, last_wafer.lot, last_wafer.step) == ("03", "A1", "etch")
    assert last_wafer.layout.diameter == 300_000
    images_by_row = {
        row_index: [(image.file, image.page, image.image_type) for image in images]
        for row_index, images in first_wafer.images.items()
    }
    assert images_by_row == {0: [("01.tif", 2, "0"), ("01.tif", 3, "31")], 2: [("01.tif", 1, "0")]}


@parametrize_syntaxes
@given(
    st.lists(st.lists(DEFECT_STRATEGY, max_size=6), min_size=1, max_size=3),
    st.integers(0, 10**6),
    st.sampled_from([7, 64, 1 << 18]),
)
def test_round_trip_is_independent_of_whitespace_case_and_chunk_size(
    format_klarf, defects_per_wafer, seed, chunk_bytes
):
    rows_by_wafer = {
        f"W{wafer_index}": [create_defect_row(defect_id, *defect) for defect_id, defect in enumerate(defects, 1)]
        for wafer_index, defects in enumerate(defects_per_wafer)
    }
    text = format_klarf(rows_by_wafer)
    expected_lot = parse_lot(text)
    content = randomize_whitespace_and_case(text, seed).encode()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tokens, "_CHUNK_BYTES", chunk_bytes)
        lot = parse_lot(content)
    assert summarize_wafers(lot) == summarize_wafers(expected_lot)
    assert replace_class_numbers(lot, "CLASSNUMBER", {}, {}) == content
    for wafer, defects in zip(lot.wafers, defects_per_wafer, strict=True):
        expected_positions = np.reshape([defect[:2] for defect in defects], (-1, 2))
        assert np.allclose(wafer.positions, expected_positions, atol=0.002)

    class_numbers = {
        (wafer_index, row_index): 1000 + row_index
        for wafer_index, defects in enumerate(defects_per_wafer)
        for row_index in range(len(defects))
    }
    class_names = {number: f"c {number}" for number in class_numbers.values()}
    updated_lot = parse_lot(replace_class_numbers(lot, "CLASSNUMBER", class_numbers, class_names))
    for wafer, original_wafer in zip(updated_lot.wafers, lot.wafers, strict=True):
        expected_names = [f"c {1000 + row_index}" for row_index in range(len(wafer))]
        assert [wafer.class_lookup.names[number] for number in wafer.class_numbers] == expected_names
        assert wafer.images == original_wafer.images
        assert np.array_equal(wafer.positions, original_wafer.positions)


@parametrize_syntaxes
def test_truncation_at_any_byte_raises_an_error_with_a_line_number(format_klarf):
    content = format_klarf(DEFECTS_BY_WAFER).rstrip().encode()
    for length in range(len(content)):
        with pytest.raises(InputError, match=r"lot.001, line \d+: "):
            parse_lot(content[:length])


@parametrize_syntaxes
@given(st.lists(CORRUPTION_STRATEGY, max_size=3))
def test_corrupt_content_raises_only_input_error(format_klarf, corruptions):
    text = format_klarf(DEFECTS_BY_WAFER)
    for start_fraction, deleted_length, inserted_text in corruptions:
        start = int(start_fraction * len(text))
        text = text[:start] + inserted_text + text[start + deleted_length :]
    try:
        assert len(summarize_wafers(parse_lot(text))) <= 3
    except InputError as error:
        assert "line" in str(error)


@parametrize_syntaxes
@pytest.mark.parametrize(
    ("old_text", "new_text"), [("\n 8 ", "\n 8 4 "), ("\n 8 ", "\n "), (" 17 ", " 17.5 "), (" 17 ", " abc ")]
)
def test_malformed_row_is_reported_with_its_line_number(format_klarf, old_text, new_text):
    text = format_klarf(DEFECTS_BY_WAFER)
    expected_line_number = text[: text.index("\n 8 ")].count("\n") + 2
    with pytest.raises(InputError, match=f"line {expected_line_number}: "):
        parse_lot(text.replace(old_text, new_text))


@pytest.mark.parametrize(
    ("corrupt_text", "expected_message"),
    [
        (lambda text: text.replace("EndOfFile", 'WaferID "04";\nEndOfFile'), "no DefectList"),
        (lambda text: text.replace('"etch";', '"etch"'), "line 4: a semicolon"),
        (lambda text: text + text, "unexpected content after EndOfFile"),
        (lambda text: text.replace('"etch"', '"etch'), "line 4: a quote"),
        (lambda text: text.replace("Spec 9", "Spec 8"), "declares 8 columns"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
    ],
)
def test_syntax_error_message_states_the_cause(corrupt_text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_lot(corrupt_text(format_flat_klarf(DEFECTS_BY_WAFER)))


def test_replace_class_numbers_changes_only_class_cells_and_lookup():
    text = format_flat_klarf(DEFECTS_BY_WAFER).replace("SummarySpec", 'VendorThing 2 "a;b" c;\nSummarySpec')
    text = text.replace("\n", "\r\n")
    content = replace_class_numbers(parse_lot(text), "CLASSNUMBER", {(0, 0): 7, (0, 2): 12}, {12: 'a "new"\nclass'})
    expected_text = (
        text.replace(" -1 0 1 1 1 0", " 12 0 1 1 1 0")
        .replace("Lookup 3", "Lookup 4")
        .replace('"scratch";', '"scratch"\r\n 12 "a \'new\' class";')
    )
    assert content.decode() == expected_text


@parametrize_syntaxes
def test_replace_class_numbers_creates_a_missing_lookup(format_klarf):
    lot = parse_lot(format_klarf(DEFECTS_BY_WAFER, lookup={}))
    class_names = {1: "凹", 2: "b"}
    updated_lot = parse_lot(replace_class_numbers(lot, "CLASSNUMBER", {(0, 1): 1, (2, 0): 2}, class_names))
    assert all(wafer.class_lookup.names == class_names for wafer in updated_lot.wafers)


def test_later_wafers_inherit_the_test_plan():
    text = format_flat_klarf(DEFECTS_BY_WAFER).replace("StepID", "SampleTestPlan 1 0 0; AreaPerTest 5e7; StepID")
    wafers = parse_lot(text).wafers
    assert [(wafer.inspected_area, len(wafer.inspected_dies)) for wafer in wafers] == [(5e7, 1)] * 3


def test_header_statements_before_wafer_id_apply_to_that_wafer():
    text = format_flat_klarf(DEFECTS_BY_WAFER).replace(
        'WaferID "03"', 'LotID "B2"; DiePitch 1 1; ClassLookup 1 5 "x"; WaferID "03"'
    )
    headers = [(wafer.lot, wafer.layout.pitch[0], wafer.class_lookup.names) for wafer in parse_lot(text).wafers[1:]]
    assert headers == [("A1", 5000, CLASS_LOOKUP), ("B2", 1, {5: "x"})]


@pytest.mark.parametrize(
    ("header", "columns", "rows", "expected_pages"),
    [
        ("TiffFileName a b.tif;", "IMAGECOUNT", "1 2 2 0 3 1", {0: [1, 2], 2: [3]}),
        ("TiffFileName a b.tif;", "IMAGECOUNT IMAGELIST", "1 2 5 0 4 0\n2 0\n3 1 9 0", {0: [5, 4], 2: [9]}),
        (
            'TiffSpec 6.1 1 "N"; TiffFileName "a b.tif";',
            "IMAGECOUNT IMAGELIST",
            "1 2 2 5 4\n2 0 0\n3 1 1 9",
            {0: [5, 4], 2: [9]},
        ),
        (
            "",
            "IMAGECOUNT IMAGELIST",
            "\n1 0 0\nFILENAME x.jpg\n2 0 0\n3 1 1 9 0\nFILENAME a b.tif\n",
            {0: [None], 2: [9]},
        ),
    ],
)
def test_parses_nonstandard_image_list_encodings(header, columns, rows, expected_pages):
    record_spec = f"DefectRecordSpec {1 + len(columns.split())} DEFECTID {columns};"
    (wafer,) = parse_lot(f"FileVersion 1 7; {header} {record_spec} DefectList {rows}; EndOfFile;").wafers
    pages_by_row = {row_index: [image.page for image in images] for row_index, images in wafer.images.items()}
    assert pages_by_row == expected_pages
    assert wafer.images[2][0].file == "a b.tif"
    assert np.isnan(wafer.positions).all()


def test_parses_missing_values_and_skips_an_xml_prefix():
    xml_prefix = '<?xml version="1.0"?>\n<a b="c">it\'s 5"</a>\n'
    text = format_nested_klarf(DEFECTS_BY_WAFER).replace("-1 -1 7;", "-1 -1 NA;")
    wafer = parse_lot(xml_prefix + text).wafers[0]
    assert np.isnan(wafer.class_numbers[0])
    assert wafer.class_numbers[2] == -1


def test_is_klarf_checks_the_signature_and_falls_back_to_the_suffix(tmp_path):
    assert is_klarf(write_text_file(tmp_path / "lot.txt", format_nested_klarf(DEFECTS_BY_WAFER)))
    assert is_klarf(write_text_file(tmp_path / "truncated.001", "FileV"))
    assert not is_klarf(write_text_file(tmp_path / "notes.txt", "a FileVersion 1 2;"))


def test_read_klarf_rejects_a_file_over_the_size_limit(tmp_path, monkeypatch):
    path = write_text_file(tmp_path / "lot.txt", format_nested_klarf(DEFECTS_BY_WAFER))
    monkeypatch.setattr(reading, "MAX_KLARF_BYTES", 100)
    with pytest.raises(InputError, match="size limit"):
        read_klarf(path)


@pytest.mark.skipif(not SAMPLES_DIRECTORY.exists(), reason="third-party KLARF samples are not part of the repository")
def test_third_party_samples_match_their_ground_truth():
    ground_truth = json.loads((SAMPLES_DIRECTORY / "truth.json").read_text())
    for file_name, expected_lot in ground_truth.items():
        path = SAMPLES_DIRECTORY / file_name
        if isinstance(expected_lot, str):  # marks a malformed sample
            with pytest.raises(InputError, match="line"):
                read_klarf(path)
            continue
        lot = read_klarf(path)
        assert lot.version == expected_lot["version"]
        assert replace_class_numbers(lot, "CLASSNUMBER", {}, {}) == path.read_bytes()
        for wafer, expected_wafer in zip(lot.wafers, expected_lot["wafers"], strict=True):
            assert wafer.id == expected_wafer["wafer"]
            assert len(wafer) == expected_wafer["defects"]
            assert wafer.columns == expected_wafer["columns"]
            assert sum(map(len, wafer.images.values())) == expected_wafer["image_refs"]
            assert len(np.unique(wafer.die_indices, axis=0)) == expected_wafer["defective_dies"]
            expected_positions = [expected_wafer["first"]["wafer_um"], expected_wafer["last"]["wafer_um"]]
            assert np.allclose(wafer.positions[[0, -1]], expected_positions, atol=1e-3, rtol=0)
