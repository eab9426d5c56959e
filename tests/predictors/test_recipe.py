import pickle
from dataclasses import replace

import pytest

import waferlens
from tests.builders.scenes import create_classified_scene, create_detection_scene, write_text_file
from waferlens import Defect, UsageError
from waferlens.core.reasons import Reason, ReasonCode
from waferlens.inference.verdict import Findings

SPOT, PIT, GOOD = (create_classified_scene(seed)[0] for seed in (300, 301, 302))


@pytest.fixture
def load_recipe(tmp_path, segmenter, classifier, model):  # the detector last, since the other worker trains it
    for name, predictor in (("boxes", model), ("classes", classifier), ("masks", segmenter)):
        (tmp_path / name).symlink_to(predictor.path)
    return lambda text: waferlens.load(write_text_file(tmp_path / "line.toml", text))


def test_classifier_labels_and_segmenter_measures(load_recipe, segmenter, class_data, tmp_path):
    recipe = load_recipe('screen = "boxes"\nclassify = "classes"\nmeasure = "masks"\nerror_rate = 0.1')
    result = recipe.inspect(PIT)
    assert (result.verdict, result.label, result.defects[0].label) == ("defect", "pit", "pit")
    assert recipe.inspect(GOOD).verdict == "pass"
    assert result.defects[0].measurements == segmenter.inspect(PIT).defects[0].measurements
    assert pickle.loads(pickle.dumps(recipe)).inspect(PIT) == result
    assert waferlens.info(recipe.path)["classes"] == recipe.classes
    metrics = waferlens.evaluate(recipe.path, class_data, tmp_path / "scores", progress=False)
    assert metrics["escapes"]["of"] == 30
    assert metrics["escapes"]["count"] <= 2
    assert (tmp_path / "scores" / "evaluation.html").exists()
    summary = waferlens.inspect(recipe.path, class_data / "test" / "spot", tmp_path / "run", progress=False)
    assert summary.verdicts["defect"] > 10


@pytest.mark.parametrize(
    "classifier_findings",
    [Findings("good", 0.99, []), Findings("pit", 0.9, [], review_reason=Reason(ReasonCode.UNKNOWN))],
)
def test_defect_found_only_by_screening_goes_to_review(load_recipe, monkeypatch, classifier_findings):
    recipe = load_recipe('screen = "boxes"\nclassify = "classes"')
    monkeypatch.setattr(recipe.steps["classify"], "find_defects", lambda *_: classifier_findings)
    result = recipe.inspect(SPOT)
    assert result.verdict == "review"
    assert result.reason.startswith("unknown")
    assert result.defects


@pytest.mark.parametrize(
    ("limits", "pixel_size", "verdict"),
    [
        ("", None, "defect"),
        ('killer_classes = ["Spot"]', None, "defect"),
        ('killer_classes = "pit"', None, "pass"),
        ("max_count = 1", None, "defect"),
        ("max_count = 2", None, "pass"),
        ('max_size = "8 px"', None, "defect"),
        ('max_size = "30px"', None, "pass"),
        ('max_size = "80nm"', "10nm", "defect"),
        ('max_size = "0.3um"', "10nm", "pass"),
        ('max_size = "0.3um"', None, "review"),
        ("max_coverage = 0.01", None, "defect"),
        ("max_coverage = 0.2", None, "pass"),
    ],
)
def test_limits_decide_the_verdict(load_recipe, limits, pixel_size, verdict):
    recipe = load_recipe(f'classify = "boxes"\n[limits]\n{limits}')
    pixels = create_detection_scene(1, defects=[(20, 20, 0), (70, 70, 0)])[0]
    result = recipe.inspect(pixels, pixel_size=pixel_size)
    assert result.verdict == verdict
    assert len(result.defects) == 2


def test_unsure_or_unmeasured_defect_does_not_pass_a_limit(load_recipe, monkeypatch):
    recipe = load_recipe('classify = "boxes"\n[limits]\nmax_count = 1')
    defect = Defect("spot", 0.9, (0, 0, 9, 9))
    findings = Findings.from_defects([defect, replace(defect, unsure=True)], 0.9)
    monkeypatch.setattr(recipe.primary_model, "find_defects", lambda *_: findings)
    assert recipe.inspect(SPOT).verdict == "review"
    recipe = load_recipe('classify = "classes"\nmeasure = "masks"\n[limits]\nmax_size = "99px"')
    assert recipe.inspect(SPOT).verdict == "pass"
    monkeypatch.setattr(recipe.steps["measure"], "find_defects", lambda *_: Findings(None, 1, []))
    assert recipe.inspect(SPOT).reason == "the defect could not be measured"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least one"),
        ('clasify = "classes"', "classify"),
        ('measure = "boxes"', "takes a segment"),
        ('screen = "missing"', "not a model"),
        ('classify = "classes"\n[limits]\nkiller_classes = ["spott"]', "spot"),
        ('classify = "classes"\n[limits]\nmax_count = 1', "need a detector"),
        ('classify = "boxes"\n[limits]\nmax_size = 5', "with a unit"),
    ],
)
def test_invalid_recipe_is_rejected(load_recipe, text, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(text)


@pytest.mark.parametrize(
    "limit", ["max_count = 3", 'killer_classes = ["pit"]', 'max_size = "90px"', "max_coverage = 0.9"]
)
@pytest.mark.parametrize("step", ["screen", "classify"])
def test_limits_do_not_pass_an_image_that_the_quality_gate_rejects(load_recipe, step, limit):
    recipe = load_recipe(f'{step} = "boxes"\n[limits]\n{limit}')
    pixels = create_detection_scene(1, 288, 96, [(30, 40, 0)])[0]
    assert recipe.inspect(pixels).verdict == "pass"
    pixels[:, 96:] = 255
    assert recipe.inspect(pixels).verdict == "review"
    pixels[:, 96:] = 120
    result = recipe.inspect(pixels)
    assert (result.verdict, result.label) == ("review", "spot")
    assert "blank" in result.reason
