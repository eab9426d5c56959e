"""End-to-end tests of the review page and the lot report in Chromium."""

import os
import shutil
import zipfile

import pytest

import waferlens
from tests.builders.lots import write_lot
from tests.builders.scenes import create_detection_scene, save_image, write_text_file
from waferlens.station.station import Station

playwright = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright")
expect = playwright.expect
CHROMIUM_PATH = os.environ.get("CHROMIUM") or shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="no browser: install Debian's chromium, or set CHROMIUM")

MARKUP_LABEL = "<img src=x>"  # must be displayed as text
LOCAL_URL_PREFIXES = ("http://127.0.0.1", "file:", "data:")


@pytest.fixture
def page():
    """A browser page that fails the test on any script error or external request."""
    errors = []

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    def record_external_request(request):
        if not request.url.startswith(LOCAL_URL_PREFIXES):
            errors.append(request.url)

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM_PATH, args=["--no-sandbox"]).new_page()
        page.on("pageerror", errors.append)
        page.on("console", record_console_error)
        page.on("request", record_external_request)
        expect.set_options(timeout=15_000)
        yield page
        assert not errors


def drag_mouse(page, start, end):
    """Drag between two points of the viewer, given in image pixels."""

    def move_mouse(x, y):
        script = f"(p => [p.x, p.y])(new DOMPoint({x}, {y}).matrixTransform(canvas.getScreenCTM()))"
        client_x, client_y = page.evaluate(script)
        page.mouse.move(client_x, client_y, steps=3)

    move_mouse(*start)
    page.mouse.down()
    move_mouse(*end)
    page.mouse.up()


def test_inspect_relabel_retrain_promote_export(page, run_server, classifier, tmp_path):
    watched_directory = tmp_path / "hot"
    watched_directory.mkdir()
    settings_path = write_text_file(tmp_path / "training.toml", 'epochs = 3\nprecision = "f32"')
    arguments = ["--model", classifier.path, "--watch", watched_directory, "--training", settings_path]
    with run_server(tmp_path / "ws", *arguments) as (url, _):
        page.goto(url)
        write_lot(watched_directory, range(300, 336))
        expect(page.locator(".card")).to_have_count(36)
        page.fill("#author", "Reviewer 1")
        page.select_option("#label", "pit")
        expect(page.locator(".card")).to_have_count(12)
        page.click("#all")
        page.keyboard.press("0")
        expect(page.locator(".card")).to_have_count(0)
        page.keyboard.press("z")
        expect(page.locator(".card")).to_have_count(12)
        page.keyboard.press("a")
        page.keyboard.press("n")
        page.keyboard.type(MARKUP_LABEL + "\n")
        expect(page.locator("#classes")).to_contain_text(MARKUP_LABEL)
        page.select_option("#label", "")
        expect(page.locator(".card")).to_have_count(24)
        page.keyboard.press("g")
        page.get_by_text("Select these").first.click()
        page.keyboard.press("c")
        page.keyboard.press("a")
        page.keyboard.press("c")
        expect(page.locator("#progress")).to_contain_text("36 of 36 reviewed")

        page.click("#tab-models")
        page.click("#retrain")
        expect(page.locator(".training")).to_contain_text("would forget pit", timeout=60_000)
        page.click("#tab-review")
        page.select_option("#status", "reviewed")
        page.select_option("#label", MARKUP_LABEL)
        expect(page.locator(".card")).to_have_count(12)
        page.locator(".card").first.click()
        for _ in range(3):  # select four items, because up to three can be held out
            page.keyboard.press("Shift+ArrowRight")
        page.locator("#classes").get_by_text("pit").click()
        expect(page.locator(".card")).to_have_count(8)
        page.click("#tab-models")
        page.click("#retrain")
        expect(page.locator(".training").first).to_contain_text(f"New classes: {MARKUP_LABEL}", timeout=180_000)
        page.get_by_role("button", name="Promote").click()
        expect(page.locator("#current")).to_contain_text("version_2")
        response = page.request.post(f"{url}/api/inspect", data=(watched_directory / "01.tif").read_bytes())
        assert MARKUP_LABEL in response.json()["results"][0]["probabilities"]
        page.click("#rollback")
        expect(page.locator("#current")).to_contain_text("version_1")
        with page.expect_download() as download:
            page.get_by_text("Corrected KLARF").click()
        corrected_path = zipfile.ZipFile(download.value.path()).extract("lot.001", tmp_path)

    class_counts = waferlens.info(corrected_path)["wafers"][0]["classes"]
    assert class_counts == {"Spot": 12, "good": 12, MARKUP_LABEL: 8, "pit": 4}
    history = Station(tmp_path / "ws").decisions.get_history()
    assert {decision["author"] for decision in history} == {"Reviewer 1"}


def test_boxes_are_drawn_moved_resized_relabelled_and_deleted(page, run_server, model, tmp_path):
    image_path = save_image(tmp_path / "a.png", create_detection_scene(1, defects=[(20, 20, 0)])[0])
    waferlens.inspect(model, image_path, tmp_path / "ws", progress=False, report=False)

    with run_server(tmp_path / "ws") as (url, _):
        page.goto(url)
        page.locator(".card").dblclick()
        expect(page.locator("#boxes rect")).to_have_count(1)
        history_entries = page.locator("#facts p b")

        drag_mouse(page, (50, 50), (70, 60))  # draw
        expect(history_entries).to_have_count(1)
        drag_mouse(page, (60, 55), (65, 75))  # move
        expect(history_entries).to_have_count(2)
        drag_mouse(page, (75, 80), (90, 90))  # resize
        expect(history_entries).to_have_count(3)
        page.keyboard.press("2")  # relabel
        expect(history_entries).to_have_count(4)
        drag_mouse(page, (20, 20), (20, 20))  # select the predicted box
        page.keyboard.press("Delete")
        expect(history_entries).to_have_count(5)

    (box,) = Station(tmp_path / "ws").items.get_item(1).boxes
    assert box["label"] == "pit"
    assert box["box"] == pytest.approx([55, 70, 90, 90], abs=0.5)


def test_click_on_the_report_map_shows_the_defect(page, tmp_path):
    klarf_path = write_lot(tmp_path, [0, 1], class_numbers=[7, 9], lookup={7: MARKUP_LABEL, 9: "b"})
    waferlens.report_lots(klarf_path, tmp_path / "out")
    defect = waferlens.info(tmp_path / "lot.001")["wafers"][0]["defects"][0]
    page.goto((tmp_path / "out" / "report.html").as_uri())
    map_side = page.locator("#map").bounding_box()["width"]
    map_span_um = 309e3  # a 300 mm wafer with its margin
    x = map_side * (0.5 + defect["x_um"] / map_span_um)
    y = map_side * (0.5 - defect["y_um"] / map_span_um)

    page.locator("#map").click(position={"x": x, "y": y})

    expect(page.locator("#defect-class")).to_have_text(MARKUP_LABEL)
    expect(page.locator("#defect-facts")).to_contain_text("01.tif, page 2")
    expect(page.locator("#defect-picture")).to_have_js_property("naturalWidth", 96)
