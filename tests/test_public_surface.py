"""The documented interface, as literals. An addition passes these tests; a removal or a rename fails them."""

import annotationlib
import ast
import csv
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import waferlens
from tests.releases.archives import extract_release, read_results
from tests.releases.server import get_json, run_server

# For each command, its positional arguments in order, and its options.
COMMANDS = {
    "demo": ("", "--out --minutes --seed --backbone --overwrite"),
    "train": (
        "task data",
        "--out --arch --minutes --epochs --seed --config --from --references --backbone --error-rate --false-call-rate "
        "--clean --class-column --images --pixel-size --data-bar-height --resume --overwrite",
    ),
    "evaluate": ("models data", "--out --json --config --references --error-rate --class-column --images --overwrite"),
    "info": ("path", "--json"),
    "simulate": ("kind", "--out --images --size --seed --classified --overwrite"),
    "inspect": (
        "model inputs",
        "--out --config --references --min-score --error-rate --heat-maps --pixel-size --data-bar-height --images "
        "--class-column --reclassify --previous --signature --leads --report --no-report --resume --cluster "
        "--overwrite",
    ),
    "compare": (
        "images references",
        "--out --config --threshold --min-score --heat-maps --pixel-size --data-bar-height --report --no-report "
        "--resume --overwrite",
    ),
    "report": ("inputs", "--out --config --images --class-column --previous --signature --leads --overwrite"),
    "serve": (
        "workspace",
        "--model --run --watch --only-klarf --data --training --config --references --host --port --token --queue "
        "--upload-mb",
    ),
    "preview": ("data", "--out --task --config --overwrite"),
    "study": ("file", "--out --data --resume --cluster"),
    "tune": (
        "task data",
        "--out --arch --minutes --epochs --trials --seed --config --references --backbone --resume --cluster "
        "--overwrite",
    ),
    "ensemble": ("models data", "--out --method --weight --flip --config --references --overwrite"),
    "export": ("model", "--out --overwrite"),
}

CLASS_NAMES = ["Comparer", "Defect", "InputError", "Model", "Recipe", "Result", "UsageError", "WaferLensError"]
FUNCTION_SIGNATURES = {
    "compare": "images, references, out, *, config=None, report=True, heat_maps=False, overwrite=False, resume=False, "
    "progress=True, **settings",
    "demo": "out='waferlens-demo', *, minutes=5.0, seed=0, overwrite=False, progress=True, **settings",
    "ensemble": "members, data, out, *, config=None, references=None, overwrite=False, **settings",
    "evaluate": "model, data, out=None, *, config=None, references=None, overwrite=False, progress=True, **settings",
    "export": "model, out, *, overwrite=False",
    "info": "path",
    "inspect": "model, inputs, out, *, config=None, references=None, report=True, heat_maps=False, overwrite=False, "
    "resume=False, progress=True, cluster=None, **settings",
    "load": "path, config=None, *, references=None, **settings",
    "preview": "data, out, *, task='detect', config=None, overwrite=False, **settings",
    "report_lots": "inputs, out, *, config=None, overwrite=False, **settings",
    "serve": "workspace, *, host='127.0.0.1', port=8765, token=None, queue=32, upload_mb=100, **options",
    "simulate": "out, *, kind='lines', images=300, size=None, seed=0, classified=False, overwrite=False, progress=True",
    "study": "file, out, *, data=None, resume=False, cluster=None, progress=True",
    "train": "task, data, out, *, config=None, from_model=None, references=None, resume=False, overwrite=False, "
    "progress=True, watch=None, **settings",
    "tune": "task, data, out, *, trials=12, config=None, references=None, resume=False, overwrite=False, cluster=None, "
    "progress=True, **settings",
}
INSPECT_SIGNATURE = "self, image, page=None, *, references=None, **settings"
INSPECT_MANY_SIGNATURE = "self, inputs, *, references=None, **settings"
METHOD_SIGNATURES = {
    "Comparer.__init__": "self, references=None, config=None, **settings",
    "Comparer.inspect": INSPECT_SIGNATURE,
    "Comparer.inspect_many": INSPECT_MANY_SIGNATURE,
    "Model.inspect": INSPECT_SIGNATURE,
    "Model.inspect_many": INSPECT_MANY_SIGNATURE,
    "Recipe.inspect": INSPECT_SIGNATURE,
    "Recipe.inspect_many": INSPECT_MANY_SIGNATURE,
    "Result.heat_map": "self",
    "Result.mask_pixels": "self",
    "Result.plot": "self, path=None",
    "Result.to_dict": "self",
    "Defect.to_dict": "self",
}

# The settings of docs/settings.md, each with a valid value.
READ_SETTINGS = {"pixel_size": "12nm", "data_bar_height": 0}
TRAIN_SETTINGS = {
    "minutes": 5,
    "epochs": 1,
    "seed": 1,
    "validation_share": 0.25,
    "precision": "f32",
    "device": "cpu",
}
OPTIMIZER_SETTINGS = {"batch_size": 8, "learning_rate": 0.01, "patience": 3}
AUGMENTATIONS = {
    "flip_horizontal": 0.3,
    "flip_vertical": True,
    "transpose": False,
    "zoom": 0.1,
    "brightness": 0.1,
    "rotation": 10,
    "shear": 5,
    "shift": 0.1,
    "hue": 0.1,
    "saturation": 0.1,
    "noise": 0.1,
}
CAPTURE_SETTINGS = {"scale": 0.5, "capture_rate": 0.9, "max_clean_review": 0.2}
DETECT_SETTINGS = OPTIMIZER_SETTINGS | CAPTURE_SETTINGS | {"augment": AUGMENTATIONS | {"mosaic": 0.5}}
YOLO_SETTINGS = DETECT_SETTINGS | {
    "anchors": 4,
    "anchor_threshold": 3,
    "iou_threshold": 0.3,
    "object_gain": 0.5,
    "class_gain": 0.5,
    "box_gain": 0.1,
    "focal_gamma": 1.5,
    "frozen_layers": 2,
    "combine": "fusion",
}
REJECT_SETTINGS = {"size": 64, "clean": ["good"], "error_rate": 0.1, "escape_rate": 0.02, "unknown_rate": 0.05}
KLARF_SETTINGS = {"class_column": "CLASSNUMBER", "unclassified": [0], "images": "lot", "reference_types": [31]}
CLASSIFY_SETTINGS = OPTIMIZER_SETTINGS | REJECT_SETTINGS | KLARF_SETTINGS | {"augment": AUGMENTATIONS}
SEGMENT_SETTINGS = DETECT_SETTINGS | {
    "loss": "dice",
    "both_ways": False,
    "augment": AUGMENTATIONS | {"mosaic": 0.5, "paste": 0.2, "distort": 0.5},
}
BACKBONE = {"backbone": "resnet18.a1_in1k"}
ARCHITECTURE_SETTINGS = {
    ("detect", "heatmap"): DETECT_SETTINGS
    | BACKBONE
    | {"slim": True, "both_ways": True, "context": True, "context_backbone": "dinov2"},
    ("detect", "yolov7-tiny"): YOLO_SETTINGS,
    ("detect", "yolov7"): YOLO_SETTINGS,
    ("detect", "yolov7-x"): YOLO_SETTINGS,
    ("detect", "retinanet"): DETECT_SETTINGS | BACKBONE | {"combine": "fusion"},
    ("classify", "patches"): CLASSIFY_SETTINGS | BACKBONE,
    ("classify", "fast"): CLASSIFY_SETTINGS | BACKBONE,
    ("classify", "cnn"): CLASSIFY_SETTINGS,
    ("classify", "resnet50"): CLASSIFY_SETTINGS,
    ("classify", "resnet50v2"): CLASSIFY_SETTINGS,
    ("signature", None): OPTIMIZER_SETTINGS | REJECT_SETTINGS,
    ("segment", "light"): SEGMENT_SETTINGS | BACKBONE | {"slim": False},
    ("segment", "unet"): SEGMENT_SETTINGS | {"width": 16},
    ("anomaly", "memory"): BACKBONE | {"false_call_rate": 0.1, "scale": 0.5, "memory_size": 512},
    ("anomaly", "autoencoder"): OPTIMIZER_SETTINGS | {"false_call_rate": 0.1, "size": 64, "latent_size": 32},
}
REPORT_SETTINGS = KLARF_SETTINGS | {
    "previous": ["lot/lot.001"],
    "signature": "models/signature",
    "leads": "leads.toml",
    "cluster_defects": 4,
    "repeater_dies": 4,
    "cluster_distance": "500um",
    "repeater_distance": "50um",
    "adder_distance": "50um",
}
LOT_SETTINGS = REPORT_SETTINGS | {"class_numbers": {"review": 99}, "reclassify": True}
RUN_SETTINGS = READ_SETTINGS | LOT_SETTINGS | {"min_score": 0.1, "threads": 1}
INSPECT_SETTINGS = RUN_SETTINGS | {"error_rate": 0.1, "precision": "f32", "device": "cpu"}
COMPARE_SETTINGS = RUN_SETTINGS | {"threshold": 6}

RESULT_FIELDS = (
    "image page width height pixel_size_nm verdict reason label score probabilities inspected_box mask coverage "
    "defects site reference appearance"
)
DEFECT_FIELDS = "label score box accepted unsure peak measurements"
MEASUREMENT_FIELDS = (
    "centroid area_px area_nm2 perimeter_px perimeter_nm length_px width_px length_nm width_nm aspect_ratio "
    "orientation_deg contrast"
)
SITE_FIELDS = "klarf lot wafer defect_id x_um y_um die_x die_y wafer_index row"
DEFECT_COLUMNS = (
    "image page verdict label score unsure x1 y1 x2 y2 width_px height_px width_nm height_nm centroid_x centroid_y "
    "area_px perimeter_px length_px defect_width_px aspect_ratio orientation_deg contrast area_nm2 perimeter_nm "
    "length_nm defect_width_nm coverage"
)
LOT_COLUMNS = "klarf lot wafer defect_id x_um y_um die_x die_y reason class_number given_class disagrees"

# Path parameters are written as {}, because their names are no part of a request.
ROUTES = [
    "POST /api/inspect",
    "GET /health",
    "GET /metrics",
    "GET /api/state",
    "GET /api/items",
    "GET /api/groups",
    "GET /api/map",
    "GET /api/items/{}",
    "GET /api/items/{}/thumbnail",
    "GET /api/items/{}/picture",
    "POST /api/decisions",
    "POST /api/undo",
    "GET /api/models",
    "POST /api/trainings",
    "POST /api/trainings/{}/promote",
    "POST /api/rollback",
    "POST /api/exports",
    "GET /api/exports/{}.zip",
]


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = extract_release("0.5.0", tmp_path_factory.mktemp("release"))
    (directory / "leads.toml").write_text('edge_ring = ["Bevel clean"]\n')
    return directory


@pytest.fixture
def in_release_directory(release_directory, monkeypatch):
    """Make the stored models and inputs available by relative path."""
    monkeypatch.chdir(release_directory)


def run_command(*arguments):
    command = [sys.executable, "-m", "waferlens", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout


def find_missing(expected_names, actual_names):
    return set(expected_names.split()) - set(actual_names)


def test_main_help_lists_every_command():
    listed_names = re.findall(r"^  (\S+)", run_command("--help"), re.MULTILINE)
    assert {*COMMANDS, "--version"} <= set(listed_names)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_its_arguments_and_options(command):
    expected_arguments, expected_options = COMMANDS[command]
    help_text = run_command(command, "--help")

    usage = help_text.splitlines()[0].partition("[OPTIONS]")[2]
    assert re.findall(r"\w+", usage.lower()) == expected_arguments.split()
    # Only the first column counts, since a description may mention another option.
    declarations = re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE)
    assert not find_missing(expected_options, re.findall(r"--[\w-]+", " ".join(declarations)))


def test_package_exports_its_names():
    assert {*CLASS_NAMES, *FUNCTION_SIGNATURES} <= set(waferlens.__all__)
    assert all(inspect.isclass(getattr(waferlens, name)) for name in CLASS_NAMES)
    assert issubclass(waferlens.UsageError, waferlens.WaferLensError)
    assert issubclass(waferlens.InputError, waferlens.WaferLensError)


def assert_signature_is_compatible(function, expected_signature):
    """New parameters must have defaults, and must not displace positional ones."""
    expected = ast.parse(f"def function({expected_signature}): ...").body[0].args
    parameters = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters
    positional_names = [argument.arg for argument in expected.args]
    keyword_names = [argument.arg for argument in expected.kwonlyargs]
    defaults = [inspect.Parameter.empty] * (len(positional_names) - len(expected.defaults))
    defaults += [ast.literal_eval(default) for default in expected.defaults + expected.kw_defaults]
    expected_defaults = dict(zip(positional_names + keyword_names, defaults, strict=True))

    assert list(parameters)[: len(positional_names)] == positional_names
    assert {name: parameters[name].default for name in expected_defaults} == expected_defaults
    assert all(parameters[name].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD for name in positional_names)
    assert all(parameters[name].kind == inspect.Parameter.KEYWORD_ONLY for name in keyword_names)
    added = [parameter for name, parameter in parameters.items() if name not in expected_defaults]
    assert all(parameter.kind == parameter.VAR_KEYWORD or parameter.default != parameter.empty for parameter in added)
    if expected.kwarg:
        assert any(parameter.kind == parameter.VAR_KEYWORD for parameter in added)


@pytest.mark.parametrize("name", FUNCTION_SIGNATURES)
def test_function_signature(name):
    assert_signature_is_compatible(getattr(waferlens, name), FUNCTION_SIGNATURES[name])


@pytest.mark.parametrize("name", METHOD_SIGNATURES)
def test_method_signature(name):
    class_name, method_name = name.split(".")
    assert_signature_is_compatible(getattr(getattr(waferlens, class_name), method_name), METHOD_SIGNATURES[name])


@pytest.mark.parametrize(("task", "architecture"), ARCHITECTURE_SETTINGS)
def test_train_accepts_its_settings(task, architecture, tmp_path, in_release_directory):
    """On an empty dataset, a valid setting leaves the error unchanged, and an unknown one is reported instead."""
    (tmp_path / "data").mkdir()

    def get_error_message(**settings):
        if architecture:
            settings["arch"] = architecture
        with pytest.raises(waferlens.WaferLensError) as error:
            waferlens.train(task, tmp_path / "data", tmp_path / "model", progress=False, **settings)
        return str(error.value)

    empty_dataset_message = get_error_message()
    assert str(tmp_path / "data") in empty_dataset_message
    assert "no_such_setting" in get_error_message(no_such_setting=1)
    read_settings = {} if task == "signature" else READ_SETTINGS  # die maps have no pixel size and no data bar
    for name, value in (read_settings | TRAIN_SETTINGS | ARCHITECTURE_SETTINGS[task, architecture]).items():
        assert get_error_message(**{name: value}) == empty_dataset_message, name


@pytest.mark.parametrize(
    ("function_name", "arguments", "settings"),
    [
        ("inspect", ["models/frozen_classifier", "lot/lot.001"], INSPECT_SETTINGS),
        ("compare", ["images/900.png", "references/900.png"], COMPARE_SETTINGS),
        ("report_lots", ["lot/lot.001"], REPORT_SETTINGS),
        ("evaluate", ["models/frozen_classifier", "runs/lot/lot.001"], INSPECT_SETTINGS),
    ],
)
def test_function_accepts_its_settings(function_name, arguments, settings, tmp_path, in_release_directory):
    function = getattr(waferlens, function_name)
    with pytest.raises(waferlens.UsageError, match="no_such_setting"):
        function(*arguments, out=tmp_path, no_such_setting=1)
    config_path = Path(f"{function_name}.toml")  # beside the inputs, since its paths count from its directory
    config_path.write_text(tomli_w.dumps(settings))
    function(*arguments, out=tmp_path, config=config_path)


def test_result_attributes(tmp_path, in_release_directory):
    model, recipe = waferlens.load("models/segmenter"), waferlens.load("recipe.toml")
    assert isinstance(model, waferlens.Model)
    assert isinstance(recipe, waferlens.Recipe)

    for predictor in (model, recipe, waferlens.Comparer("references/901.png")):
        result = predictor.inspect("images/901.png")
        assert isinstance(result, waferlens.Result)
        assert isinstance(result.defects[0], waferlens.Defect)
        assert not find_missing(RESULT_FIELDS, dir(result))
        assert not find_missing(RESULT_FIELDS, result.to_dict())
        assert not find_missing(DEFECT_FIELDS, dir(result.defects[0]))
        assert result.heat_map().shape == result.mask_pixels().shape == (result.height, result.width)
    assert np.asarray(result.plot(tmp_path / "plot.png")).ndim == 3
    assert (tmp_path / "plot.png").is_file()
    first_result, *_ = model.inspect_many("lot/lot.001")
    assert not find_missing(SITE_FIELDS, dir(first_result.site))


def read_columns(run_directory):
    with (run_directory / "defects.csv").open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file))


def test_image_run_files_and_fields(tmp_path, in_release_directory):
    summary = waferlens.inspect("models/segmenter", "images", tmp_path, heat_maps=True, progress=False)

    file_names = [path.name for path in tmp_path.iterdir()]
    assert not find_missing("results.jsonl defects.csv report.html run.json masks heat_maps", file_names)
    results = read_results(tmp_path)
    assert Counter(summary.verdicts) == Counter(result["verdict"] for result in results)
    for result in results:
        assert result["format_version"] == 1
        assert not find_missing(RESULT_FIELDS, result)
    defect = results[0]["defects"][0]
    assert not find_missing(DEFECT_FIELDS, defect)
    assert not find_missing(MEASUREMENT_FIELDS, defect["measurements"])
    assert read_columns(tmp_path)[: len(DEFECT_COLUMNS.split())] == DEFECT_COLUMNS.split()


def test_lot_run_files_and_fields(tmp_path, in_release_directory):
    summary = waferlens.inspect("models/frozen_classifier", "lot/lot.001", tmp_path, progress=False)

    results = read_results(tmp_path)
    assert list(summary.classified) == [tmp_path / "lot.001"]
    assert Counter(summary.lot_defects) >= Counter(result["verdict"] for result in results)
    assert (tmp_path / "wafers.csv").is_file()
    assert not find_missing(SITE_FIELDS, results[0]["site"])
    assert not find_missing(f"{DEFECT_COLUMNS} {LOT_COLUMNS}", read_columns(tmp_path))


def test_http_routes(tmp_path, in_release_directory):
    config_path = tmp_path / "settings.toml"
    config_path.write_text('pixel_size = "12nm"\nmin_score = 0.1\nprecision = "f32"\ndevice = "cpu"\nthreads = 1\n')
    query = {"name": "site.png", "pixel_size": "5nm", "min_score": 0.2, "masks": "true"}
    image = Path("images/900.png").read_bytes()

    with run_server(tmp_path / "workspace", "--model", "models/segmenter", "--config", config_path) as client:
        paths = get_json(client, "/openapi.json")["paths"]
        response = client.post("/api/inspect", params=query, content=image).raise_for_status().json()
        assert client.post("/api/inspect", files={"file": ("site.png", image)}).json()["results"][0]["defects"]
        assert [client.get(route).status_code for route in ("/", "/health", "/metrics")] == [200, 200, 200]

    routes = {f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}" for path in paths for method in paths[path]}
    assert set(ROUTES) <= routes
    (result,) = response["results"]
    assert response["model"]
    assert not find_missing(f"{RESULT_FIELDS} mask_png", result)
    assert (result["image"], result["pixel_size_nm"]) == ("site.png", 5)
