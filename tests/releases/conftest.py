from functools import cache

import pytest

from tests.releases.archives import extract_release

pytest.register_assert_rewrite("tests.releases.comparison")


@pytest.fixture(scope="session")
def get_release_directory(tmp_path_factory):
    """A function from a version to its extracted archive. Tests share that directory and must not write to it."""

    @cache
    def extract_once(version):
        return extract_release(version, tmp_path_factory.mktemp(f"release_{version}_"))

    return extract_once
