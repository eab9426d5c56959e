from dataclasses import replace

from tests.builders.scenes import create_detection_scene
from waferlens import Result
from waferlens.report.inspection import write_inspection_report
from waferlens.report.summary import RunSummary


def test_report_counts_all_images_and_has_bounded_size(model, tmp_path):
    result = model.inspect(create_detection_scene(3)[0])
    report_path = tmp_path / "report.html"

    def render_report(pair_count):
        """Return the report of `pair_count` defective images and `pair_count` failed images."""
        summary = RunSummary()
        for index in range(pair_count):
            summary.add_result(replace(result, image=f"{index}.png"))
            summary.add_result(Result(f"bad {index}.png", 0, "error", "truncated"))
        write_inspection_report(report_path, summary, model.description)
        return report_path.read_text(encoding="utf-8")

    small_report = render_report(300)
    large_report = render_report(20_000)
    assert len(large_report) < len(small_report) + 200
    assert "40,000 images" in large_report
    assert "20,000 failed" in large_report
    class_count = len({defect.label for defect in result.defects})
    assert large_report.count("data:image/jpeg") == 8 + 10 * class_count  # overlays, and crops per class
