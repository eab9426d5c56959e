"""`--resume` and `--overwrite` after interruptions, changed inputs and write errors."""

import errno
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import waferlens
from tests.builders.lots import create_defect_row, format_flat_klarf, write_tiff_stack
from tests.builders.scenes import create_classified_scene, create_die_image, read_results, save_image, write_text_file
from waferlens import UsageError


@pytest.fixture
def inputs(tmp_path):
    input_directory = tmp_path / "in"
    write_tiff_stack(input_directory / "01.tif", range(12))
    rows = [create_defect_row(index, images=[2 * index + 1, 2 * index + 2]) for index in range(6)]
    write_text_file(input_directory / "lot.001", format_flat_klarf({"01": rows}))
    for seed in range(4):
        save_image(input_directory / f"more{seed}" / "same.png", create_classified_scene(seed)[0])
    return input_directory


def read_visible_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def run_inspection(model, inputs, output_directory, **options):
    return waferlens.inspect(model, inputs, output_directory, report=False, progress=False, **options)


def build_inspect_command(model, inputs, output_directory, *options):
    return [sys.executable, "-m", "waferlens", "inspect", model.path, inputs, "--out", output_directory, *options]


def run_with_file_size_limit(command, max_bytes):
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size)


def test_resume_completes_a_run_truncated_at_any_byte(classifier, inputs, tmp_path):
    complete_directory = tmp_path / "complete"
    expected_verdicts = run_inspection(classifier, inputs, complete_directory).verdicts
    expected_files = read_visible_files(complete_directory)
    mask_files = [result["mask"] for result in read_results(complete_directory)]
    results_content = expected_files["results.jsonl"]
    rng = random.Random(0)
    for iteration in range(12):
        output_directory = shutil.copytree(complete_directory, tmp_path / f"truncated{iteration}")
        truncated_content = results_content[: rng.randrange(len(results_content))]
        (output_directory / "results.jsonl").write_bytes(truncated_content)
        # In every second iteration, the mask of the last complete line is missing too.
        mask_count = max(0, truncated_content.count(b"\n") - iteration % 2)
        for name in ("lot.001", *mask_files[mask_count:]):
            (output_directory / name).unlink()
        assert run_inspection(classifier, inputs, output_directory, resume=True).verdicts == expected_verdicts
        assert read_visible_files(output_directory) == expected_files


def test_resume_rejects_changed_model_settings_or_inputs(classifier, segmenter, inputs, tmp_path):
    output_directory = tmp_path / "out"
    run_inspection(classifier, inputs, output_directory, resume=True)
    original_files = read_visible_files(output_directory)
    with pytest.raises(UsageError, match="another model"):
        run_inspection(segmenter, inputs, output_directory, resume=True)
    with pytest.raises(UsageError, match="other settings"):
        run_inspection(classifier, inputs, output_directory, resume=True, min_score=0.1)
    save_image(inputs / "a.png", create_classified_scene(0)[0])
    with pytest.raises(UsageError, match="inputs have changed"):
        run_inspection(classifier, inputs, output_directory, resume=True)
    assert read_visible_files(output_directory) == original_files


def test_resume_loses_no_result_after_a_full_disk_and_kills(classifier, tmp_path):
    stack_path = write_tiff_stack(tmp_path / "stack.tif", [*range(30)] * 20)
    output_directory = tmp_path / "out"
    results_path = output_directory / "results.jsonl"
    command = build_inspect_command(classifier, stack_path, output_directory, "--no-report", "--resume")

    failed_process = run_with_file_size_limit(command, 9000)
    assert failed_process.returncode == 1
    assert "results.jsonl" in failed_process.stderr
    assert "--resume" in failed_process.stderr
    assert "Traceback" not in failed_process.stderr
    assert all((output_directory / result["mask"]).exists() for result in read_results(output_directory))

    for _ in range(2):
        kill_size = results_path.stat().st_size + 20000
        process = subprocess.Popen(command)
        while process.poll() is None and results_path.stat().st_size < kill_size:
            time.sleep(0.002)
        process.kill()
        process.wait()
    run_inspection(classifier.path, stack_path, output_directory, resume=True)
    run_inspection(classifier.path, stack_path, tmp_path / "complete")
    assert read_visible_files(output_directory) == read_visible_files(tmp_path / "complete")


@pytest.mark.parametrize("changed_file", ["in/1.bmp", "golden/1.bmp", "in/stack.tif", "in/1.txt"])
def test_resume_reinspects_changed_files(tmp_path, changed_file):
    clean_image = create_die_image(0)[0]
    defective_image = create_die_image(1, defects=[(40, 40, 0)])[0]
    for directory in ("in", "golden"):
        for index in range(3):
            save_image(tmp_path / directory / f"{index}.bmp", clean_image)
        write_tiff_stack(tmp_path / directory / "stack.tif", [clean_image, clean_image])
    write_text_file(tmp_path / "in/1.txt", "PixelSize=10")
    compare_images = partial(waferlens.compare, tmp_path / "in", tmp_path / "golden", report=False, progress=False)
    compare_images(tmp_path / "resumed")
    original_files = read_visible_files(tmp_path / "resumed")

    path = tmp_path / changed_file
    original_stat = path.stat()
    if path.suffix == ".txt":
        write_text_file(path, "PixelSize=20")
    elif path.suffix == ".tif":
        write_tiff_stack(path, [clean_image, defective_image])
    else:
        save_image(path, defective_image)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # neither size nor time shows the change

    compare_images(tmp_path / "resumed", resume=True)
    compare_images(tmp_path / "new")
    expected_files = read_visible_files(tmp_path / "new")
    assert read_visible_files(tmp_path / "resumed") == expected_files
    assert expected_files != original_files


@pytest.mark.parametrize("locked_file", ["defects.csv", "results.jsonl", "lot.001", "masks/same.png"])
def test_overwrite_keeps_the_previous_run_if_a_file_is_locked(
    classifier, segmenter, inputs, tmp_path, monkeypatch, locked_file
):
    output_directory = tmp_path / "out"
    run_inspection(classifier, inputs, output_directory)
    original_files = read_visible_files(output_directory)
    original_open = Path.open

    def deny_write_access(operation):
        """Simulate Windows while a spreadsheet program has `locked_file` open."""

        def run_operation(*arguments, **options):
            has_read_mode = arguments[1:2] in ((), ("rb",)) and "w" not in options.get("mode", "")
            is_read = operation is original_open and has_read_mode
            if output_directory / locked_file in arguments[:2] and not is_read:
                raise PermissionError(errno.EACCES, "Permission denied")
            return operation(*arguments, **options)

        return run_operation

    for method_name in ("open", "replace", "unlink"):
        monkeypatch.setattr(Path, method_name, deny_write_access(getattr(Path, method_name)))
    with pytest.raises(OSError, match=locked_file):
        run_inspection(segmenter, inputs, output_directory, overwrite=True)
    assert read_visible_files(output_directory) == original_files


def test_overwrite_keeps_the_previous_run_if_no_result_can_be_written(classifier, inputs, tmp_path):
    output_directory = tmp_path / "out"
    run_inspection(classifier, inputs, output_directory)
    original_files = read_visible_files(output_directory)
    command = build_inspect_command(classifier, inputs, output_directory, "--overwrite")
    assert run_with_file_size_limit(command, 800).returncode == 1
    assert read_visible_files(output_directory) == original_files
