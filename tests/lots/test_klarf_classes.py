import csv
import shutil

import pytest

import waferlens
from tests.builders.lots import (
    CLASS_LOOKUP,
    create_defect_row,
    format_flat_klarf,
    format_nested_klarf,
    write_lot,
    write_tiff_stack,
)
from tests.builders.scenes import (
    create_classified_scene,
    create_detection_scene,
    read_results,
    save_image,
    write_text_file,
)
from waferlens import UsageError
from waferlens.formats.klarf.reading import read_klarf

# Seeds of `create_classified_scene`. Adding a multiple of 3 gives another image of the same class.
SPOT_SEED = 300
PIT_SEED = 301
GOOD_SEED = 302


def run_inspection(model, inputs, output_directory, **options):
    """Return the run summary and the rows of defects.csv."""
    summary = waferlens.inspect(model, inputs, output_directory, **{"progress": False, "report": False} | options)
    with (output_directory / "defects.csv").open(encoding="utf-8-sig") as table:
        return summary, list(csv.DictReader(table))


def read_klarf_classes(path, column="CLASSNUMBER"):
    return [
        wafer.class_lookup.names.get(number, number)
        for wafer in read_klarf(path).wafers
        for number in wafer.parse_column(column).tolist()
    ]


@pytest.mark.parametrize("format_klarf", [format_flat_klarf, format_nested_klarf])
def test_defect_classes_are_written_to_klarf(classifier, tmp_path, format_klarf):
    write_tiff_stack(
        tmp_path / "in" / "01.tif",
        [PIT_SEED, SPOT_SEED, GOOD_SEED, SPOT_SEED + 3, SPOT_SEED + 6, PIT_SEED + 3, SPOT_SEED, SPOT_SEED, PIT_SEED],
    )
    pages_by_defect = [[2], [1], [3], [], [4, 5], [6, 7], [8, (9, 31)]]
    wafers = {
        "01": [create_defect_row(index, images=pages) for index, pages in enumerate(pages_by_defect)],
        "02": [create_defect_row(1, images=[1])],
    }
    text = format_klarf(wafers)
    file = write_text_file(tmp_path / "in" / "lot.001", text)
    summary, rows = run_inspection(classifier, tmp_path / "in", tmp_path / "out", report=True)
    expected_classes = ["Spot", "pit", "good", "Unclassified", "Spot", "review", "Spot", "review"]
    assert read_klarf_classes(tmp_path / "out" / "lot.001") == expected_classes
    assert file.read_text() == text
    assert summary.lot_defects["no image"] == 1
    assert summary.classified == [tmp_path / "out" / "lot.001"]
    assert [row["defect_id"] for row in rows] == list("0124561")
    assert float(rows[0]["score"]) > 0.5
    assert rows[0]["class_number"] == "7"
    assert "disagree" in rows[4]["reason"]
    assert "not found" in rows[6]["reason"]
    assert rows[6]["verdict"] == "review"
    records = read_results(tmp_path / "out")
    assert len(records) == 9
    assert records[0]["page"] == 1
    assert records[0]["site"]["x_um"] == 100
    assert records[-1]["verdict"] == "error"
    assert [result.label for result in classifier.inspect_many([file])] == [record["label"] for record in records]


def test_existing_class_is_kept_unless_reclassify_is_set(classifier, tmp_path):
    file = write_lot(tmp_path, [SPOT_SEED, PIT_SEED, PIT_SEED], class_numbers=[7, 9, 0])
    summary, rows = run_inspection(classifier, file, tmp_path / "a", report=True)
    assert read_klarf_classes(tmp_path / "a" / "lot.001") == ["Spot", "scratch", "pit"]
    assert summary.lot_defects["disagree"] == 1
    assert [(row["given_class"], row["disagrees"]) for row in rows] == [
        ("Spot", "false"),
        ("scratch", "true"),
        ("", "false"),
    ]
    assert "1 disagree" in (tmp_path / "a" / "report.html").read_text()
    run_inspection(classifier, file, tmp_path / "b", reclassify=True)
    assert read_klarf_classes(tmp_path / "b" / "lot.001") == ["Spot", "pit", "pit"]


@pytest.mark.parametrize(
    ("lookup", "settings", "expected"),
    [
        ({0: "Accept"}, {}, "Accept"),
        ({0: "Accept"}, {"unclassified": 0}, "spot"),
        ({-1: "Not Classified"}, {}, 0),
        ({}, {}, "spot"),
        ({0: "Review"}, {}, "spot"),
        (CLASS_LOOKUP, {"class_numbers": {"spot": 9, "review": 99}}, "scratch"),
    ],
)
def test_class_lookup_and_settings_determine_unclassified_numbers(classifier, tmp_path, lookup, settings, expected):
    run_inspection(classifier, write_lot(tmp_path, [SPOT_SEED], lookup=lookup), tmp_path / "out", **settings)
    assert read_klarf_classes(tmp_path / "out" / "lot.001") == [expected]


def test_class_column_is_configurable_and_invalid_settings_are_rejected(classifier, tmp_path):
    file = write_lot(tmp_path, [SPOT_SEED], class_numbers=[9])
    run_inspection(classifier, file, tmp_path / "out", class_column="roughbinnumber")
    assert read_klarf_classes(tmp_path / "out" / "lot.001") == ["scratch"]
    assert read_klarf_classes(tmp_path / "out" / "lot.001", "ROUGHBINNUMBER") == ["Spot"]
    summary, _ = run_inspection(classifier, file, tmp_path / "b", class_column="ROUGHBIN")
    assert "roughbinnumber" in str(summary.failures[0].reason)
    for inputs, settings in (
        (file, {"class_numbers": {"spott": 1}}),
        (file, {"class_numbers": {"spot": 1, "review": 1}}),
        (tmp_path / "01.tif", {"reclassify": True}),
    ):
        with pytest.raises(UsageError, match=next(iter(settings))):
            run_inspection(classifier, inputs, tmp_path / "c", **settings)


@pytest.mark.parametrize("pages", [[1, 2, 4], [0, 1, 2], [1, 1, 1]])
def test_page_mismatch_writes_no_klarf(classifier, tmp_path, pages):
    file = write_lot(tmp_path, [SPOT_SEED, PIT_SEED, GOOD_SEED])
    run_inspection(classifier, file, tmp_path / "out")
    defect_rows = [create_defect_row(index, images=[page]) for index, page in enumerate(pages)]
    write_text_file(file, format_flat_klarf({"01": defect_rows}))
    summary, _ = run_inspection(classifier, file, tmp_path / "out", overwrite=True)
    assert "do not fit" in str(summary.failures[0].reason)
    assert summary.images == 1
    assert not (tmp_path / "out" / "lot.001").exists()


def test_truncated_tiff_sends_missing_pages_to_review(classifier, tmp_path):
    file = write_lot(tmp_path, [SPOT_SEED, PIT_SEED, PIT_SEED + 3])
    (tmp_path / "01.tif").write_bytes((tmp_path / "01.tif").read_bytes()[:12000])
    run_inspection(classifier, file, tmp_path / "out")
    assert read_klarf_classes(tmp_path / "out" / "lot.001") == ["review", "review", "pit"]


def test_image_paths_resolve_only_inside_search_directories(classifier, tmp_path):
    outside_image = save_image(tmp_path / "elsewhere" / "a.png", create_classified_scene(SPOT_SEED)[0])
    save_image(tmp_path / "in" / "pictures" / "b.png", create_classified_scene(PIT_SEED)[0])
    (tmp_path / "in" / "link.png").symlink_to(outside_image)
    names = [str(outside_image), "../elsewhere/a.png", "link.png", r"D:\tool\Pictures\B.PNG"]
    for index, name in enumerate(names):
        file = write_text_file(
            tmp_path / "in" / "lot.001",
            format_flat_klarf({"01": [create_defect_row(1, images=[1])]}, stack_name_template=name),
        )
        is_inside = "B.PNG" in name
        _, rows = run_inspection(classifier, file, tmp_path / f"a{index}")
        assert rows[0]["label"] == ("pit" if is_inside else "")
        _, rows = run_inspection(classifier, file, tmp_path / f"b{index}", images=outside_image.parent)
        assert rows[0]["label"] == ("pit" if is_inside else "spot")


def test_input_is_not_overwritten_and_equal_names_get_separate_outputs(classifier, tmp_path):
    first = write_lot(tmp_path / "a", [SPOT_SEED])
    second = write_lot(tmp_path / "b", [PIT_SEED])
    summary, _ = run_inspection(classifier, [first, second], tmp_path / "out")
    assert [read_klarf_classes(path) for path in summary.classified] == [["Spot"], ["pit"]]
    for inputs, output_directory in ((first, first.parent), (summary.classified[1], tmp_path / "out")):
        with pytest.raises(UsageError, match="never overwritten"):
            run_inspection(classifier, inputs, output_directory, overwrite=True)
    for _ in range(2):  # the second run must not read the output of the first
        summary, _ = run_inspection(classifier, tmp_path / "a", tmp_path / "a" / "run", overwrite=True)
        assert summary.images == 1


def test_compare_uses_references_listed_in_klarf(tmp_path):
    images = [create_detection_scene(1, defects=defects)[0] for defects in ([(40, 40, 0)], [], [], [])]
    write_tiff_stack(tmp_path / "01.tif", images)
    defect_rows = [
        create_defect_row(1, images=[(1, 30), (2, 31)]),
        create_defect_row(2, images=[3]),
        create_defect_row(3, images=[(4, 31)]),
    ]
    file = write_text_file(tmp_path / "lot.001", format_nested_klarf({"01": defect_rows}))
    waferlens.compare(file, None, tmp_path / "out", progress=False, report=False)
    records = read_results(tmp_path / "out")
    assert records[0]["defects"]
    assert records[0]["reference"]["page"] == 1
    assert [record["verdict"] for record in records[1:]] == ["error"] * 2


@pytest.mark.parametrize(("lots", "unit"), [("AAA", "wafer"), ("ABC", "lot")])
def test_training_on_klarf_splits_validation_by_wafer_or_lot(classify_briefly, tmp_path, lots, unit):
    from waferlens.tasks.classify.postprocess.held_out import HeldOutPredictions

    for index, lot in enumerate(lots):
        lookup = CLASS_LOOKUP | {3: "pit", 4: "Review"}
        write_lot(
            tmp_path / "lots",
            range(6 * index, 6 * index + 6),
            f"{index}.001",
            class_numbers=[7, 3, 0, 7, 3, 4],
            lookup=lookup,
            lot=lot,
            wafer=f"0{index}",
        )
    shutil.copytree(tmp_path / "lots", tmp_path / "lots" / "test")
    model = classify_briefly(data=tmp_path / "lots")
    assert sorted(model.classes) == ["Spot", "pit"]
    assert f"Validation is split by {unit}." in model.card.notes
    assert model.card.trained_on.training_images == 12
    held_out = HeldOutPredictions.from_bytes(model.model_directory.read_file("held_out.safetensors"))
    assert len(set(held_out.groups)) == 3
    assert waferlens.evaluate(model, tmp_path / "lots", progress=False)["images"] == 12


def test_simulated_lot_matches_its_truth_table(tmp_path):
    waferlens.simulate(tmp_path, kind="lot", images=12, size=96, classified=True, progress=False)
    info = waferlens.info(tmp_path / "simulated_lot.001")
    with (tmp_path / "simulated_truth.csv").open(encoding="utf-8-sig") as table:
        true_classes = [row["class"] for row in csv.DictReader(table)]
    klarf_classes = read_klarf_classes(tmp_path / "simulated_lot.001")
    pairs = [
        (actual, expected)
        for actual, expected in zip(klarf_classes, true_classes, strict=True)
        if actual != "Unclassified"
    ]
    assert len(pairs) == 12
    assert sum(wafer["listed_images"] for wafer in info["wafers"]) == 12
    assert all(actual == expected for actual, expected in pairs)
    assert not info["problems"]
    assert info["version"] == "1.2"
    assert set(info["wafers"][0]["defects"][0]) == {"id", "x_um", "y_um", "class_number"}
