import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_ind

import waferlens
from tests.builders.scenes import write_text_file
from waferlens import UsageError
from waferlens.experiments import trial
from waferlens.experiments.plan import StudyPlan
from waferlens.experiments.search_space import create_search_space
from waferlens.experiments.statistics import compare_variants
from waferlens.experiments.study import select_best_model_per_class
from waferlens.experiments.tune import _compute_pruning_thresholds, _open_study

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def test_example_studies_expand_to_expected_variants():
    counts = {
        path.stem: len(StudyPlan.from_file(path).build_variant_settings()) for path in EXAMPLES_DIRECTORY.glob("*.toml")
    }
    assert counts == {"yolov7_grid": 33, "yolov7_reduced": 3, "yolov7_sizes": 3}
    variants = StudyPlan.from_file(EXAMPLES_DIRECTORY / "yolov7_grid.toml").build_variant_settings()
    assert variants["augment.shear = 15"]["augment"] == variants["default"]["augment"] | {"shear": 15}


def test_significance_matches_scipy_t_test():
    rng = np.random.default_rng(0)
    for shift in np.linspace(0, 5, 40):
        base_values = rng.normal(0, 1, 3)
        variant_values = rng.normal(shift, 1, 4)
        base_runs = [{"a": value} for value in base_values]
        variant_runs = [{"a": value, "c": None} for value in variant_values]
        table = compare_variants({"default": base_runs, "b": variant_runs})
        assert table["b"]["a"]["beyond_noise"] == (ttest_ind(base_values, variant_values).pvalue < 0.05)
    assert not compare_variants({"default": [{"a": 0}], "b": [{"a": 1}]})["b"]["a"]["beyond_noise"]


def test_study_resumes_and_selects_best_models(tiny_data, backbone, tmp_path):
    base_plan = f"seeds = [0]\n[base]\nepochs = 1\nscale = 0.33\nprecision = 'f32'\nbackbone = '{backbone}'\n"
    file = write_text_file(tmp_path / "study.toml", base_plan)
    output_directory = tmp_path / "study"
    (first_run,) = waferlens.study(file, output_directory, data=tiny_data, progress=False)["runs"]
    original_mtime = (output_directory / first_run["model"] / "model.json").stat().st_mtime_ns
    for text, message in ((base_plan, "--resume"), (base_plan + "[vary]\nlearning_rat = [1]", "learning_rate")):
        with pytest.raises(UsageError, match=message):
            waferlens.study(write_text_file(file, text), output_directory, data=tiny_data)
    write_text_file(file, base_plan + "[variants.'<b>still']\nlearning_rate = 1e-9")
    summary = waferlens.study(file, output_directory, data=tiny_data, resume=True, progress=False)
    assert list(summary["tables"]) == ["validation"]
    assert "&lt;b&gt;still" in (output_directory / "study.html").read_text()
    assert (output_directory / first_run["model"] / "model.json").stat().st_mtime_ns == original_mtime
    assert len(summary["runs"]) == 2
    assert select_best_model_per_class(output_directory) == [output_directory / first_run["model"]]
    ensemble = waferlens.ensemble(output_directory, tiny_data, tmp_path / "best")
    assert ensemble.card.network.names == [Path(first_run["model"]).name]


def test_search_space_excludes_fixed_and_inapplicable_settings():
    space, defaults = create_search_space("detect", {"augment": {"zoom": 0}}, None)
    assert "augment.noise" in space
    assert {"augment.zoom", "object_gain", "loss"}.isdisjoint(space)
    assert defaults["learning_rate"] == 0.012
    assert list(create_search_space("anomaly", {}, None)[0]) == ["memory_size"]
    for invalid_ranges in ({"scale": 3}, {"scale": {"low": 1}}, {"augment": {"zom": [1]}}):
        with pytest.raises(UsageError, match="search"):
            create_search_space("detect", {}, invalid_ranges)


def test_interrupted_search_resumes_and_trains_best_model(tiny_data, backbone, tmp_path, monkeypatch):
    settings = {"epochs": 1, "scale": 0.33, "precision": "f32", "backbone": backbone, "progress": False}
    learning_rates = []
    original_train = trial.train

    def train_or_interrupt(*args, **options):
        learning_rates.append(options["learning_rate"])
        if len(learning_rates) == 2:
            raise KeyboardInterrupt
        return original_train(*args, **options)

    def run_tuning(**overrides):
        search = {"learning_rate": [1e-9, 0.012]}
        return waferlens.tune("detect", tiny_data, tmp_path, trials=2, search=search, **settings | overrides)

    monkeypatch.setattr(trial, "train", train_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_tuning()
    for overrides, message in (({}, "--resume"), ({"resume": True, "scale": 0.5}, "other data or settings")):
        with pytest.raises(UsageError, match=message):
            run_tuning(**overrides)
    model = run_tuning(resume=True)
    record = json.loads((tmp_path / "trials.json").read_text())
    assert len(learning_rates) == 4
    assert [entry["state"] for entry in record["trials"]] == ["complete", "fail", "complete"]
    assert model.card.training.settings["learning_rate"] == record["best"]["learning_rate"] == 0.012


def test_trial_below_median_is_pruned(tmp_path):
    study = _open_study(tmp_path, {}, {}, 0)
    for score in (0.5, 0.6):
        optuna_trial = study.ask()
        optuna_trial.report(score, 3)
        study.tell(optuna_trial, score)
    thresholds = _compute_pruning_thresholds(study)
    trial.TrialResult(thresholds).report_score(0.55, 0.56)  # above the median, so not pruned
    result = trial.TrialResult(thresholds)
    result.report_score(0.2, 0.1)  # too early to be pruned
    with pytest.raises(trial.TrialPrunedError):
        result.report_score(0.55, 0.54)
