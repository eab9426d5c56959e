import numpy as np

import waferlens
from tests.builders.scenes import create_detection_scene, read_results, save_image, write_text_file, write_yolo_dataset


def create_scene_with_blank_bar(seed):
    """The bar has no text, so automatic data bar detection does not find it."""
    pixels, boxes = create_detection_scene(seed)
    return np.vstack([pixels, np.zeros((20, 96), np.uint8)]), boxes


def test_training_data_bar_height_is_the_default_of_every_predictor(train_briefly, tmp_path):
    data = write_yolo_dataset(tmp_path / "data", {"train": range(8), "val": range(8, 12)}, create_scene_with_blank_bar)
    model = train_briefly(data=data, data_bar_height=20)
    image = save_image(tmp_path / "a.png", create_scene_with_blank_bar(50)[0])
    predictors = [
        waferlens.load(model.path),
        waferlens.load(write_text_file(tmp_path / "line.toml", 'screen = "model"')),
        waferlens.ensemble([model, model], data, tmp_path / "ensemble"),
        train_briefly("child", data, from_model=model, backbone=None),
    ]
    for predictor in predictors:
        assert predictor.inspect(image).inspected_box == (0, 0, 96, 96)
        assert predictor.inspect(image, data_bar_height=0).inspected_box == (0, 0, 96, 116)
    waferlens.inspect(model.path, image, tmp_path / "run", report=False)
    assert read_results(tmp_path / "run")[0]["inspected_box"] == [0, 0, 96, 96]
