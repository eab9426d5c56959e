"""Robustness to unusual and damaged input files, for a model of each task and for a recipe."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import waferlens
from tests.builders.scenes import (
    append_data_bar,
    create_classified_scene,
    create_striped_scene,
    read_results,
    save_image,
    write_text_file,
)


@pytest.fixture(params=["model", "classifier", "segmenter", "screen", "recipe"])
def predictor_and_images(request, tmp_path):
    """A predictor, a defective image and a clean image."""
    if request.param == "screen":
        return (
            request.getfixturevalue("screen"),
            create_striped_scene(300, spot_center=(30, 40))[0],
            create_striped_scene(308)[0],
        )
    if request.param == "recipe":
        steps = {"screen": "model", "classify": "classifier", "measure": "segmenter"}
        text = "".join(f'{step} = "{request.getfixturevalue(name).path}"\n' for step, name in steps.items())
        return (
            waferlens.load(write_text_file(tmp_path / "line.toml", text)),
            create_classified_scene(300)[0],
            create_classified_scene(302)[0],
        )
    return request.getfixturevalue(request.param), create_classified_scene(300)[0], create_classified_scene(302)[0]


def save_in_all_encodings(pixels, directory):
    directory.mkdir()
    picture = Image.fromarray(pixels)
    for mode in ("L", "LA", "RGB", "RGBA", "P"):
        picture.convert(mode).save(directory / f"{mode}.PNG")
    picture.save(directory / "웨이퍼 1.bmp")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise for display
    Image.fromarray(np.rot90(pixels)).save(directory / "rotated.png", exif=exif)
    tifffile.imwrite(directory / "12 bits.tif", pixels * np.uint16(16), compression="lzw")
    tifffile.imwrite(directory / "float.TIFF", pixels / np.float32(255))
    tifffile.imwrite(directory / "white is zero.tif", 255 - pixels, photometric="miniswhite")
    with tifffile.TiffWriter(directory / "stack.tif") as stack:
        stack.write(pixels * np.uint16(257))
        stack.write(pixels[::4, ::4], subfiletype=1)
        stack.write(pixels)
    for system_file in ("Thumbs.db", ".DS_Store", "._L.PNG"):
        write_text_file(directory / system_file, "x")
    return directory


def test_result_is_independent_of_file_encoding(predictor_and_images, tmp_path):
    predictor, defective, clean = predictor_and_images
    for pixels, verdict in ((defective, "defect"), (clean, "pass")):
        input_directory = save_in_all_encodings(pixels, tmp_path / verdict)
        waferlens.inspect(predictor, input_directory, tmp_path / "out", overwrite=True, progress=False)
        results = read_results(tmp_path / "out")
        expected = predictor.inspect(pixels)
        assert [(result["verdict"], result["label"]) for result in results] == [(verdict, expected.label)] * 12
        assert len({result["mask"] for result in results}) == (12 if results[0]["mask"] else 1)
        if expected.defects:
            for result in results:
                assert result["defects"][0]["box"] == pytest.approx(expected.defects[0].box, abs=1.5)


def test_degraded_or_truncated_image_never_passes(predictor_and_images, tmp_path):
    predictor, _, clean = predictor_and_images
    noise = np.random.default_rng(0).normal(0, 5, clean.shape)
    blurred = cv2.GaussianBlur(clean, (0, 0), 5)
    degraded_images = [
        np.full_like(clean, 120),
        np.clip(clean * 2.0, 0, 255),
        blurred,
        blurred + noise,
        120 + 5 * noise,
        clean[:4, :5],
    ]
    results = predictor.inspect_many([image.astype(np.uint8) for image in degraded_images])
    assert "pass" not in [result.verdict for result in results]
    for suffix in ("png", "jpg", "bmp", "tif"):
        path = save_image(tmp_path / f"truncated.{suffix}", clean)
        content = path.read_bytes()
        path.write_bytes(content[: len(content) * 3 // 4])
        assert predictor.inspect(path).verdict == "error"


def test_data_bar_is_excluded_and_small_defect_is_found_in_wide_image(predictor_and_images):
    predictor, defective, clean = predictor_and_images
    wide_image = np.hstack([clean, clean[:, ::-1]] * 6 + [defective])
    result = predictor.inspect(append_data_bar(wide_image))
    assert result.inspected_box == (0, 0, 1248, 96)
    assert result.verdict != "pass"
    assert all(defect.box[3] <= 96 for defect in result.defects)
    assert any(defect.box[2] > 1152 for defect in result.defects)
