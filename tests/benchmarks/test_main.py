"""The benchmark entry point. No test needs a dataset or trains a model."""

from pathlib import Path

import pytest

from benchmarks.__main__ import GROUPS, main
from benchmarks.context import Context

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def test_lists_every_group_without_arguments(capsys):
    main([])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(GROUPS)


@pytest.mark.parametrize("group", GROUPS)
def test_manual_has_the_command_and_the_header_of_each_group(group, tmp_path):
    header = next(GROUPS[group](Context(tmp_path, tmp_path, tmp_path)))
    _, command, following_text = MANUAL_PATH.read_text(encoding="utf-8").rpartition(f"-m benchmarks {group} DATA")
    assert command
    assert f"| {' | '.join(header)} |" in following_text.split("\n#")[0]


def test_group_prints_a_markdown_table(tmp_path, capsys):
    main(["compare", str(tmp_path), "--size-factor", "0.01"])
    header, separator, *rows = capsys.readouterr().out.splitlines()
    assert (header, separator) == ("| Measure | Figure |", "| --- | --- |")
    assert rows[-1].startswith("| Pairs per second | ")
    assert all(row.startswith("| ") and row.endswith(" |") and row.count("|") == 3 for row in rows)


def test_missing_dataset_is_named(tmp_path):
    with pytest.raises(SystemExit, match="deeppcb does not exist"):
        main(["detection", str(tmp_path)])
