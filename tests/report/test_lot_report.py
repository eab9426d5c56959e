import numpy as np

from waferlens.formats.klarf.lot import WaferLayout
from waferlens.lots.wafer_summary import DefectGroup, LotSummary, WaferSignature, WaferSummary
from waferlens.report.lot_report import write_lot_report


def create_wafer_summary(index, defect_count, **fields):
    return WaferSummary(
        klarf_path="lot.001",
        index=index,
        lot="A",
        id=f"0{index + 1}",
        step="etch",
        layout=WaferLayout(),
        radius=150_000,
        dies=np.array([[0, 0], [0, 1]]),
        defect_ids=np.arange(defect_count),
        positions=np.zeros((defect_count, 2)),
        sizes=np.ones(defect_count),
        classes=["pit"],
        class_indices=np.zeros(defect_count, int),
        defect_flags=np.zeros(defect_count, np.uint8),
        area_cm2=10,
        defective_die_count=1,
        density_limit=2,
        **fields,
    )


def test_report_shows_every_analysis_result(tmp_path):
    # Jinja resolves the attribute names in `selectattr` and `map` at run time, so only rendering checks them.
    excursion_wafer = create_wafer_summary(
        1,
        50,
        clusters=[DefectGroup(20, 30_000, -40_000, 500, "pit")],
        repeaters=[DefectGroup(6, 700, 900, 10, "pit")],
        adder_count=30,
        signature=WaferSignature("Donut", 0.6, is_confident=False, leads=["resist develop"]),
    )
    write_lot_report(tmp_path / "report.html", LotSummary([create_wafer_summary(0, 10), excursion_wafer]))

    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    for expected_text in (
        "<b>60</b>defects",
        "<b>3</b>defects per cm²",
        "<b>50.0%</b>of 4 dies defective",
        "<b>1</b>clusters",
        "<b>1</b>repeaters",
        "<b>30</b>adders",
        "<b>1</b>excursions",
        '<span class="excursion">excursion</span>',
        ".excursion {",
        "Donut?",
        "resist develop",
        "30.0, -40.0",
        "700, 900",
    ):
        assert expected_text in html
