import json

import numpy as np
import pytest
import typer
from scipy.cluster.hierarchy import fclusterdata

import waferlens
from tests.builders.lots import DIE_PITCH, create_defect_row, format_flat_klarf
from tests.builders.scenes import save_image, write_text_file
from waferlens import UsageError
from waferlens.cli.output import print_lots_and_exit
from waferlens.lots.spatial import group_nearby_points


def sample_wafer_points(rng, count):
    points = 140_000 * np.sqrt(rng.random(count)) * np.exp(2j * np.pi * rng.random(count))
    return np.column_stack([points.real, points.imag])


def write_klarf(path, wafers, **options):
    rows_by_wafer = {
        wafer_id: [create_defect_row(index, x, y) for index, (x, y) in enumerate(points)]
        for wafer_id, points in wafers.items()
    }
    return write_text_file(path, format_flat_klarf(rows_by_wafer, **options))


def analyze_wafers(tmp_path, wafers, **settings):
    klarf_file = write_klarf(tmp_path / "lot.001", wafers)
    return waferlens.report_lots(klarf_file, tmp_path / "out", overwrite=True, **settings)["wafers"]


def test_groups_are_bounded_by_single_linkage_clusterings():
    for seed in range(10):
        points = np.random.default_rng(seed).uniform(-50, 50, (200, 2))
        lower_bound = fclusterdata(points, 0.82 * 5, "distance")
        upper_bound = fclusterdata(points, 1.18 * 5, "distance")
        group_ids = group_nearby_points(points, 5)
        for finer, coarser in ((lower_bound, group_ids), (group_ids, upper_bound)):
            assert len({*zip(finer, coarser, strict=True)}) == len(set(finer))


def test_injected_clusters_repeaters_adders_and_excursions_are_found(tmp_path):
    rng = np.random.default_rng(0)
    wafers = {f"0{number}": sample_wafer_points(rng, 100) for number in range(1, 5)}
    wafers["05"] = sample_wafer_points(rng, 5000)
    wafers["06"] = np.empty((0, 2))
    repeater_points = np.array([[700, 900]]) + np.arange(-3, 3)[:, None] * DIE_PITCH * 3
    previous_file = write_klarf(tmp_path / "earlier.001", {"1": wafers["01"][:70] + 20})
    wafers["02"] = np.vstack([wafers["02"], rng.normal((30000, -40000), 300, (20, 2)), repeater_points])
    summaries = analyze_wafers(tmp_path, wafers, previous=previous_file)
    assert [summary["excursion"] for summary in summaries] == [False] * 4 + [True, False]
    assert [summary["adders"] for summary in summaries[:2]] == [30, None]
    assert [(summary["cluster_count"], summary["repeater_count"]) for summary in summaries] == [
        (0, 0),
        (1, 1),
        *[(0, 0)] * 4,
    ]
    cluster = summaries[1]["clusters"][0]
    repeater = summaries[1]["repeaters"][0]
    assert cluster["count"] == 20
    assert abs(cluster["x_um"] - 30000) < 300
    assert (repeater["count"], repeater["x_um"]) == (6, 3200.5)
    assert summaries[0]["density_per_cm2"] == pytest.approx(100 / (summaries[0]["dies"] * 0.2), 1e-4)
    assert 3300 < summaries[0]["dies"] < 3534
    strict_settings = {"cluster_defects": 21, "repeater_dies": 7, "adder_distance": "10um", "previous": previous_file}
    short_distance_settings = strict_settings | {"cluster_defects": 5, "repeater_dies": 3, "cluster_distance": "1um"}
    for settings, expected_repeater_count in ((strict_settings, 0), (short_distance_settings, 1)):
        first, second, *_ = analyze_wafers(tmp_path, wafers, **settings)
        assert first["adders"] == 100
        assert second["cluster_count"] == 0
        assert second["repeater_count"] == expected_repeater_count
    assert analyze_wafers(tmp_path, wafers, repeater_distance="500um")[0]["repeater_count"] > 0


def test_report_escapes_names_and_shows_warnings(tmp_path):
    file = write_klarf(tmp_path / "lot.001", {"</script><b>": [(0, 0)]}, lot="=1+1", lookup={0: "</script><i>"})
    write_text_file(file, file.read_text().replace("StepID", "DieOrigin 5 0; StepID"))
    truncated_file = write_text_file(tmp_path / "cut.001", "FileVersion 1 2;")
    report = waferlens.report_lots([file, truncated_file], tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "</script><" not in page
    assert "unverified" in page
    assert "truncated" in report["failed_inputs"][0]
    assert "'=1+1" in (tmp_path / "out" / "wafers.csv").read_text()


@pytest.mark.parametrize(("is_unsure", "expected_suffix"), [(False, ", Donut"), (True, ", perhaps Donut")])
def test_unsure_pattern_is_printed_with_qualifier(is_unsure, expected_suffix, tmp_path, capsys):
    (wafer,) = analyze_wafers(tmp_path, {"01": [(0, 0)]})
    wafers = [wafer | {"pattern": "Donut", "pattern_unsure": is_unsure}]
    with pytest.raises(typer.Exit):
        print_lots_and_exit({"failed_inputs": [], "wafers": wafers}, tmp_path)
    assert capsys.readouterr().out.splitlines()[0].endswith(expected_suffix)


def test_duplicates_in_archive_are_identified_by_page(tmp_path):
    maps = np.random.default_rng(0).integers(1, 3, (3, 25, 25), np.uint8)[[0, 1, 2, 1]]
    np.savez(tmp_path / "maps.npz", pixels=maps, label=["a", "b", "a", "b"], split=["train"] * 3 + ["test"])
    (message,) = waferlens.info(tmp_path / "maps.npz")["copies_across_splits"]
    assert "page 3 (test)" in message
    assert "page 1 (train)" in message


def test_signature_model_reports_patterns_and_leads(tmp_path):
    rng = np.random.default_rng(0)
    y, x = np.mgrid[-1:1:25j, -1:1:25j]
    radius = np.hypot(x, y)
    names = ["Center", "Edge-Ring", "none"] * 40
    zones = {"Center": radius < 0.3, "Edge-Ring": radius > 0.85, "none": radius < 0}
    maps = [(radius <= 1.01) * (1 + (rng.random(x.shape) < 0.04 + 0.8 * zones[name])) for name in names]
    np.savez(tmp_path / "maps.npz", pixels=np.array(maps, np.uint8), label=names, split=["train"] * 96 + ["test"] * 24)
    model = waferlens.train(
        "signature",
        tmp_path / "maps.npz",
        tmp_path / "model",
        epochs=12,
        size=32,
        batch_size=32,
        precision="f32",
        progress=False,
    )
    assert waferlens.evaluate(model, tmp_path / "maps.npz", progress=False)["accuracy"] == 1
    assert model.card.trained_on.training_images < 96
    description = json.loads(waferlens.export(model, tmp_path / "maps.onnx").with_suffix(".json").read_text())
    assert "each die" in description["steps"][0]
    assert description["outputs"].startswith("logits")
    map_image = save_image(tmp_path / "map.png", np.pad(np.array([0, 128, 255], np.uint8)[maps[0]], 3))
    assert model.inspect(map_image).probabilities == model.inspect(maps[0]).probabilities
    assert "not a die map" in str(model.inspect(rng.integers(0, 255, (30, 30), np.uint8)).reason)

    points = sample_wafer_points(rng, 6000) * 1.04
    wafers = {"01": points[np.hypot(*points.T) < 45000], "02": points[np.hypot(*points.T) > 128000], "03": points[:30]}
    leads = write_text_file(tmp_path / "leads.toml", '"edge ring" = ["Chamber B"]')
    summaries = analyze_wafers(tmp_path, wafers, signature=model.path, leads=leads)
    assert [summary["pattern"] for summary in summaries] == names[:3]
    assert "CMP" in summaries[0]["leads"][0]
    assert summaries[1]["leads"] == ["Chamber B"]
    assert [result.label for result in model.inspect_many(tmp_path / "lot.001")] == names[:3]
    with pytest.raises(UsageError, match="signature"):
        analyze_wafers(tmp_path, wafers, leads=leads)


@pytest.mark.parametrize(("lot", "adder_count"), [("A1", 1), ("a1.02", 1), ("A1-B", 1), ("A12", None), ("A1B", None)])
def test_adders_are_counted_only_against_same_or_parent_lot(tmp_path, lot, adder_count):
    previous = write_text_file(tmp_path / "before.001", format_flat_klarf({"01": [create_defect_row(1)]}, lot="A1"))
    current = write_text_file(
        tmp_path / "now.001", format_flat_klarf({"01": [create_defect_row(1), create_defect_row(2, x=9000)]}, lot=lot)
    )
    (wafer,) = waferlens.report_lots(current, tmp_path / "report", previous=previous)["wafers"]
    assert wafer["adders"] == adder_count
