"""Read the archives that `generate.py` writes."""

import json
import sqlite3
import tarfile
from contextlib import closing
from functools import cache
from pathlib import Path

ARCHIVE_DIRECTORY = Path(__file__).resolve().parent
BUILD_DIRECTORY = Path("/tmp/waferlens-release")  # runs and workspaces store absolute paths under it


def parse_version(version):
    return tuple(map(int, version.split(".")))


VERSIONS = sorted((path.name.removesuffix(".tar.xz") for path in ARCHIVE_DIRECTORY.glob("*.tar.xz")), key=parse_version)
WORKSPACE_VERSIONS = [version for version in VERSIONS if parse_version(version) >= (0, 4, 0)]


@cache
def read_manifest(version):
    with tarfile.open(ARCHIVE_DIRECTORY / f"{version}.tar.xz") as archive:
        member = next(member for member in archive if member.name == "manifest.json")
        return json.load(archive.extractfile(member))


def list_entries(section, versions=VERSIONS):
    """Return (version, name) for each entry in the manifests' `section`, which is "models" or "runs"."""
    return [(version, name) for version in versions for name in read_manifest(version)[section]]


def extract_release(version, directory):
    """Extract an archive, and point its absolute paths at `directory` as if the release had run there."""
    with tarfile.open(ARCHIVE_DIRECTORY / f"{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    old_prefix, new_prefix = str(BUILD_DIRECTORY), str(directory)
    for path in [*directory.rglob("run.json"), *directory.glob("workspace.json")]:
        path.write_text(path.read_text().replace(old_prefix, new_prefix))
    for path in directory.rglob("review.db"):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE runs SET record = replace(record, ?, ?)", (old_prefix, new_prefix))
    return directory


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_results(run_directory):
    return [json.loads(line) for line in (run_directory / "results.jsonl").read_bytes().splitlines()]
