import json
import os
import subprocess
import sys

import pytest

from tests.builders.scenes import create_detection_scene, read_results, save_image
from waferlens.cli.main import main

# Runs the CLI in a new interpreter. It logs and rejects every socket use, also in child processes, and lists the
# slow-to-import modules that are loaded at exit.
AUDITED_CLI_SCRIPT = """
import atexit, os, sys

def reject_socket_use(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        os.write(2, b"CONNECTION")
        raise OSError("no network")

sys.addaudithook(reject_socket_use)
tracked_modules = {"torch", "numpy", "matplotlib", "openvino_telemetry"}
atexit.register(lambda: print("LOADED", *sorted(tracked_modules & set(sys.modules)), file=sys.stderr))
from waferlens.cli.main import main
main()
"""


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the CLI in this process and returns (exit code, stdout, stderr)."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["waferlens", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def run_audited_cli(home_directory, *arguments):
    """Assert that the command uses no socket and leaves `home_directory` empty. Return the tracked modules it loads."""
    home_directory.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {"HOME": str(home_directory)}
    command = [sys.executable, "-c", AUDITED_CLI_SCRIPT, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "CONNECTION" not in process.stderr
    assert list(home_directory.iterdir()) == []
    return process.stderr.split("LOADED")[1].split()


def test_help_imports_no_slow_modules(tmp_path):
    assert run_audited_cli(tmp_path / "home", "--help") == []


def test_inspect_imports_no_torch_and_opens_no_connection(model, data, tmp_path):
    arguments = ("inspect", model.model_directory.path, data / "images/test", "--out", tmp_path / "out")
    assert run_audited_cli(tmp_path / "home", *arguments) == ["numpy"]


def test_train_opens_no_connection(tiny_data, backbone, tmp_path):
    config_file = tmp_path / "settings.toml"
    config_file.write_text("scale = 0.33\nepochs = 1\n")
    options = ("--out", tmp_path / "model", "--backbone", backbone, "--config", config_file)
    assert run_audited_cli(tmp_path / "home", "train", "detect", tiny_data, *options) == ["numpy", "torch"]


def test_inspect_reports_corrupt_file_and_processes_the_other_files(run_cli, model, tmp_path):
    input_directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    for name in ("a.png", "c.png"):
        save_image(input_directory / name, create_detection_scene(3)[0])
    corrupt_file = input_directory / "b.png"
    corrupt_file.write_bytes((input_directory / "a.png").read_bytes()[:999])
    arguments = ("inspect", model.model_directory.path, input_directory, "--out", output_directory)

    exit_code, _, stderr = run_cli(*arguments)
    results = read_results(output_directory)
    assert exit_code == 1
    assert [result["verdict"] for result in results] == ["defect", "error", "defect"]
    failed_result = results[1]
    assert failed_result["score"] is None
    assert failed_result["defects"] == []
    assert failed_result.keys() == results[0].keys()
    assert "b.png" in stderr
    assert "truncated" in (output_directory / "report.html").read_text(encoding="utf-8")

    exit_code, _, _ = run_cli(*arguments)  # the output directory exists, and --overwrite is not set
    assert exit_code == 2

    corrupt_file.unlink()
    exit_code, _, _ = run_cli(*arguments, "--overwrite", "--no-report", "--min-score", 0.001, "--pixel-size", "10nm")
    assert exit_code == 0
    result = read_results(output_directory)[0]
    assert result["pixel_size_nm"] == 10
    assert not result["defects"][-1]["accepted"]
    assert not (output_directory / "report.html").exists()


def test_evaluate_prints_json_and_writes_plots(run_cli, model, data, tmp_path):
    model_path = model.model_directory.path
    exit_code, stdout, _ = run_cli("evaluate", model_path, data, "--json", "--out", tmp_path)
    evaluation = json.loads(stdout)
    assert exit_code == 0
    assert evaluation == json.loads((tmp_path / "evaluation.json").read_text())
    assert set(evaluation["classes"]) == {"spot", "pit"}
    assert (tmp_path / "precision_recall.png").stat().st_size > 10_000
    assert (tmp_path / "evaluation.html").exists()

    _, stdout, _ = run_cli("evaluate", model_path, model_path, data)
    assert stdout.count("(all)") == 2
    assert "false calls per image" in stdout


def test_info_describes_images_directories_datasets_and_models(run_cli, model, data):
    paths = (data / "images/test/200.png", data / "images/test", data, model.model_directory.path)
    image_info, directory_info, dataset_info, model_info = (
        json.loads(run_cli("info", path, "--json")[1]) for path in paths
    )
    expected = {"width": 96, "height": 96, "pages": 1, "bit_depth": 8, "pixel_size_nm": None, "data_bar_height": 0}
    assert expected.items() <= image_info.items()
    assert "16" in json.dumps(directory_info)
    assert dataset_info["layout"] == "YOLO"
    assert model_info["classes"] == ["spot", "pit"]
    for path in paths:
        _, stdout, _ = run_cli("info", path)
        assert "problems: none" in stdout


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train detcet . --out m", "Did you mean 'detect'"),
        ("train detect missing --out m", "does not exist"),
        ("train detect . --out m", "No box labels"),
        ("inspect . . --out o", "not a model"),
        ("inspect MODEL missing.png --out o", "does not exist"),
        ("inspect MODEL . --out o", "No images"),
        ("inspect MODEL . --out o --pixel-size 12", "with a unit"),
        ("simulate --out s --size 5", "size"),
        ("inspect MODEL", "Missing"),
    ],
)
def test_usage_error_exits_with_2_and_writes_no_files(
    run_cli, model, tmp_path, monkeypatch, command_line, expected_message
):
    monkeypatch.chdir(tmp_path)
    arguments = [model.model_directory.path if token == "MODEL" else token for token in command_line.split()]
    exit_code, stdout, stderr = run_cli(*arguments)
    assert exit_code == 2
    assert stdout == ""
    assert list(tmp_path.iterdir()) == []
    assert expected_message in stderr


def test_demo_writes_model_and_report_marked_as_simulated(run_cli, backbone, tmp_path):
    exit_code, stdout, _ = run_cli("demo", "--out", tmp_path, "--minutes", 0.5, "--backbone", backbone)
    assert exit_code == 0
    assert "simulated images" in stdout
    assert (tmp_path / "model/model.json").exists()
    assert "simulated images only" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_classifier_is_trained_inspected_and_evaluated(run_cli, tiny_classes, class_data, backbone, tmp_path):
    config_file = tmp_path / "settings.toml"
    config_file.write_text("size = 32\nepochs = 2\n")
    model_path = tmp_path / "model"
    options = ("--error-rate", 0.1, "--arch", "fast", "--backbone", backbone, "--config", config_file)
    exit_code, stdout, _ = run_cli("train", "classify", tiny_classes, "--out", model_path, *options)
    assert exit_code == 0
    assert "(macro)" in stdout
    assert "on 18 validation images" in stdout

    exit_code, _, _ = run_cli("inspect", model_path, class_data / "test/pit", "--out", tmp_path / "run", "--heat-maps")
    assert exit_code == 0
    assert len(list((tmp_path / "run/heat_maps").iterdir())) == 15

    _, stdout, _ = run_cli("evaluate", model_path, class_data, "--json", "--error-rate", 0.2)
    evaluation = json.loads(stdout)
    assert evaluation["images"] == 45
    assert evaluation["thresholds"]["error_rate"] == 0.2

    _, stdout, _ = run_cli("evaluate", model_path, class_data)
    assert "Classified without review: " in stdout
    _, stdout, _ = run_cli("info", model_path)
    assert "error_rate: 0.1" in stdout
