"""How many distinct defects training holds out, and what it says if there are too few."""

import pytest

from tests.builders.scenes import create_surface_shot, write_yolo_dataset
from waferlens.datasets.box_layouts import read_box_dataset
from waferlens.inference.card import Preprocessing
from waferlens.inference.pass_rule import HeldOutDefects
from waferlens.tasks.detect.settings import DetectSettings
from waferlens.training.data import read_training_data
from waferlens.training.defect_split import split_by_boxes
from waferlens.training.job import TrainingJob

SHOT_COUNT = 3


def split_sites(directory, splits, **settings):
    """`splits` has image numbers. Each `SHOT_COUNT` consecutive numbers show one defect."""
    write_yolo_dataset(directory, splits, lambda number: create_surface_shot(*divmod(number, SHOT_COUNT)))
    job = TrainingJob(
        "detect", directory, directory / "out", DetectSettings.parse(settings), None, None, False, 1e12, False
    )
    samples = read_box_dataset(directory, with_test=False).samples
    return split_by_boxes(read_training_data(samples, Preprocessing(channels=1, scale=1), job), job)


def list_sites(examples):
    return [
        int(example.sample.page.display_name.split("/")[-1].removesuffix(".png")) // SHOT_COUNT for example in examples
    ]


def count_missing_labels(split_data):
    groups = split_data.defect_groups
    held_out = HeldOutDefects(len(set(groups.by_example.values())), groups.labelled_count, groups.max_share)
    return held_out.count_missing_labels(0.05)


@pytest.mark.parametrize(
    ("site_count", "min_count", "max_count"), [(10, 2, 2), (30, 9, 10), (50, 19, 20), (110, 22, 23)]
)
def test_split_holds_out_the_defects_that_the_escape_rate_needs(tmp_path, site_count, min_count, max_count):
    split_data = split_sites(tmp_path, {"": range(SHOT_COUNT * site_count)})
    validation_sites = list_sites(split_data.validation_examples)
    assert set(validation_sites).isdisjoint(list_sites(split_data.training_examples))
    assert min_count <= len(set(validation_sites)) <= max_count
    # The first images cover every defect once.
    assert len(set(validation_sites[: len(set(validation_sites))])) == len(set(validation_sites))
    assert len(set(split_data.defect_groups.by_example.values())) == len(set(validation_sites))


def test_given_validation_share_is_not_exceeded(tmp_path):
    split_data = split_sites(tmp_path, {"": range(SHOT_COUNT * 30)}, validation_share=0.2)
    assert len(set(list_sites(split_data.validation_examples))) == 6
    assert count_missing_labels(split_data) == 15


def test_the_stated_number_of_further_defects_allows_pass(tmp_path):
    missing_count = count_missing_labels(split_sites(tmp_path / "few", {"": range(SHOT_COUNT * 10)}))
    assert missing_count == 13
    assert count_missing_labels(split_sites(tmp_path / "less", {"": range(SHOT_COUNT * 22)})) == 1
    assert count_missing_labels(split_sites(tmp_path / "enough", {"": range(SHOT_COUNT * 23)})) == 0


def test_defect_in_both_given_splits_is_not_held_out(tmp_path):
    split_data = split_sites(tmp_path, {"train": range(10), "val": range(10, 18)})  # site 3 is images 9 to 11
    assert set(list_sites(split_data.defect_groups.by_example)) == {4, 5}
    assert "Not used for the pass threshold: 2 validation images" in split_data.notes[-1]
