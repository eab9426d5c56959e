"""Models and recipes that earlier releases wrote give the same results, and can be trained further."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import waferlens
from tests.releases.archives import (
    VERSIONS,
    WORKSPACE_VERSIONS,
    list_entries,
    parse_version,
    read_json,
    read_manifest,
    read_results,
)
from tests.releases.comparison import assert_matches, assert_runs_match
from tests.releases.synthetic import write_dataset
from waferlens.metrics.verdicts import compute_bounded_rate

# Every model format and every task. The other models are trained further under the marker `slow`.
DEFAULT_WARM_STARTS = {
    ("0.1.0", "detector"),
    ("0.2.0", "frozen_classifier"),
    ("0.2.0", "segmenter"),
    ("0.3.0", "memory_anomaly"),
    ("0.4.0", "signature"),
    ("0.4.0", "slim_detector"),
    ("0.5.0", "slim_detector"),
}
WARM_STARTS = [
    pytest.param(version, name, marks=() if (version, name) in DEFAULT_WARM_STARTS else pytest.mark.slow)
    for version, name in list_entries("models")
    if name != "ensemble"
]
MIN_INHERITED_SHARE = 0.75
# 0.4.0 and 0.5.0 give a model of format 4 different identities. The identities of this release must not change again.
IDENTITY_VERSION = "0.5.0"


@pytest.mark.parametrize(("version", "name"), list_entries("runs"))
def test_results_and_identity_equal_those_of_the_release(version, name, get_release_directory, tmp_path, monkeypatch):
    release_directory = get_release_directory(version)
    monkeypatch.chdir(release_directory)

    waferlens.inspect(out=tmp_path, progress=False, **read_manifest(version)["runs"][name])

    stored_run = release_directory / "runs" / name
    assert_runs_match(tmp_path, stored_run)
    identity = read_json(tmp_path / "run.json")["identity"]
    if parse_version(version) >= parse_version(IDENTITY_VERSION):
        assert identity == read_json(stored_run / "run.json")["identity"]
    elif name in read_manifest(version)["models"]:
        assert identity == read_manifest(IDENTITY_VERSION)["earlier_identities"][f"{version}/{name}"]


@pytest.mark.parametrize(("version", "name"), list_entries("models"))
def test_info_reports_the_whole_card_and_no_problems(version, name, get_release_directory):
    model_directory = get_release_directory(version) / "models" / name

    description = waferlens.info(model_directory)

    assert description["problems"] == []
    assert_matches(description, read_json(model_directory / "model.json"), ignored_keys=["checksums", "bounds"])
    for rate in description["metrics"].values():
        if isinstance(rate, dict) and "bounds" in rate:  # stored as two-sided, and reported as one-sided
            assert rate == compute_bounded_rate(rate["count"], rate["of"])


@pytest.mark.parametrize("version", WORKSPACE_VERSIONS)
def test_info_reports_no_problems_in_a_recipe(version, get_release_directory):
    assert waferlens.info(get_release_directory(version) / "recipe.toml")["problems"] == []


@pytest.mark.parametrize("version", VERSIONS)
def test_int8_graph_finds_the_strongest_defects(version, get_release_directory):
    """int8 arithmetic depends on the processor, so only clear calls are compared, and not their scores."""
    release_directory = get_release_directory(version)
    graph_path = min(release_directory.glob("models/*/network.int8.onnx"))
    model = waferlens.load(graph_path.parent, precision="int8")
    stored_results = read_results(release_directory / "runs" / graph_path.parent.name)
    expected = max((result for result in stored_results if result["defects"]), key=lambda result: result["score"])

    defect = model.inspect(release_directory / expected["image"], min_score=0.05).defects[0]

    assert defect.label == expected["defects"][0]["label"]
    assert list(defect.box) == pytest.approx(expected["defects"][0]["box"], abs=4)


def get_inherited_share(parent_directory, child_directory):
    """Return the share of the parent's weight matrices that the child has too, under any name."""
    child_weights = list(load_file(child_directory / "weights.safetensors").values())

    def is_inherited(weight):
        return any(other.shape == weight.shape and np.allclose(other, weight, atol=1e-4) for other in child_weights)

    parent_weights = load_file(parent_directory / "weights.safetensors").values()
    return np.mean([is_inherited(weight) for weight in parent_weights if weight.ndim > 1])


@pytest.mark.parametrize(("version", "name"), WARM_STARTS)
def test_training_continues_from_the_stored_weights(version, name, get_release_directory, tmp_path):
    release_directory, manifest = get_release_directory(version), read_manifest(version)
    parent_directory = release_directory / "models" / name
    task, has_references = manifest["models"][name]["task"], manifest["models"][name]["references"]
    data_directory = write_dataset(tmp_path / "data", task, image_count=24, first_seed=300)
    # With a negligible learning rate, the new weights show what was taken from the parent.
    settings = {} if name == "memory_anomaly" else {"epochs": 1, "learning_rate": 1e-9}
    if task in ("detect", "segment"):
        settings["scale"] = 0.33
    if name == "autoencoder_anomaly":  # these have to repeat the values of the parent
        settings |= {"size": 32, "latent_size": 8}
    if has_references:
        settings["references"] = data_directory / "references"

    child_directory = tmp_path / "model"
    model = waferlens.train(
        task, data_directory, child_directory, from_model=parent_directory, precision="f32", progress=False, **settings
    )

    assert get_inherited_share(parent_directory, child_directory) >= MIN_INHERITED_SHARE
    assert waferlens.info(child_directory)["classes"] == waferlens.info(parent_directory)["classes"]
    image_path = release_directory / manifest["runs"][name]["inputs"] / "900.png"
    options = {"references": release_directory / "references"} if has_references else {}
    assert model.inspect(image_path, **options).verdict != "error"
