import io

import pytest
import tifffile

import waferlens
from tests.builders.lots import create_defect_row, format_flat_klarf, write_tiff_stack
from tests.builders.scenes import create_detection_scene, read_results, save_image, write_text_file


def write_tiff(path, seed):
    content = io.BytesIO()
    tifffile.imwrite(content, create_detection_scene(seed)[0])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.getvalue())


def test_images_in_a_directory_are_recognized_by_content(model, tmp_path):
    directory = tmp_path / "in"
    for seed, name in enumerate(("b.I01", "c.t01", "d.001", "e", "copying.tif.part")):
        write_tiff(directory / name, seed)
    save_image(directory / "a.png", create_detection_scene(0)[0]).rename(directory / "a.dat")
    write_text_file(directory / "empty.I02", "")
    write_text_file(directory / "notes.log", "BMP files are not used on this tool")
    verdicts = {result.image.rpartition("/")[2]: result.verdict for result in model.inspect_many(directory)}
    assert list(verdicts) == ["a.dat", "b.I01", "c.t01", "d.001", "e", "empty.I02"]
    assert [name for name, verdict in verdicts.items() if verdict == "error"] == ["empty.I02"]
    assert waferlens.inspect(model, directory, tmp_path / "run", report=False).images == 6
    assert waferlens.info(directory)["images"] == 5


@pytest.mark.parametrize("name", ["site.I01", "site.scan"])
def test_label_file_resolves_image_with_tool_suffix(tmp_path, name):
    write_tiff(tmp_path / "images" / name, 0)
    write_text_file(tmp_path / "labels.csv", f"file,class\n/tool/{name},spot\n")
    assert waferlens.info(tmp_path / "labels.csv")["splits"]["unsplit"]["classes"] == {"spot": 1}


@pytest.mark.parametrize(
    "create_inputs", [lambda path: path, lambda path: iter([path]), lambda path: sorted(path.iterdir())]
)
def test_inspect_many_lists_the_same_inputs_as_the_command(model, tmp_path, create_inputs):
    directory = tmp_path / "in"
    write_tiff_stack(directory / "01.tif", [0, 2])
    write_text_file(directory / "lot.001", format_flat_klarf({"01": [create_defect_row(1, images=[(1, 30), (2, 31)])]}))
    save_image(directory / "single.png", create_detection_scene(1)[0])
    waferlens.inspect(model, directory, tmp_path / "run", report=False)
    results = [result.to_dict() for result in model.inspect_many(create_inputs(directory))]
    assert results == read_results(tmp_path / "run")
    assert [(result["page"], bool(result["site"])) for result in results] == [(0, True), (0, False)]


def test_inspect_applies_klarf_settings_of_the_call(model, tmp_path):
    write_tiff_stack(tmp_path / "images" / "01.tif", [0])
    klarf_text = format_flat_klarf({"01": [create_defect_row(1, images=[1])]})
    klarf_path = write_text_file(tmp_path / "lots" / "lot.001", klarf_text)
    assert model.inspect(klarf_path).verdict == "error"
    (expected,) = model.inspect_many(klarf_path, images=tmp_path / "images")
    assert expected.verdict != "error"
    assert model.inspect(klarf_path, images=tmp_path / "images").to_dict() == expected.to_dict()


def test_references_among_the_inputs_are_not_inspected(tmp_path):
    for name in ("a.png", "golden/a.png"):
        save_image(tmp_path / name, create_detection_scene(0)[0])
    (result,) = waferlens.Comparer(tmp_path / "golden").inspect_many(tmp_path)
    assert result.image == str(tmp_path / "a.png")
