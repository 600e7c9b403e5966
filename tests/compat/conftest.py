import contextlib

import pytest

from tests.compat.release import extract, release_driver
from tests.compat.scenario import use_crontab_file


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return extract(tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(release, ctl):
    """Release 0.1.0, with the same home and inventory as `ctl`."""
    with contextlib.closing(release_driver(release, ctl.folder, ctl.key)) as driver:
        yield driver


@pytest.fixture(autouse=True)
def crontab_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", use_crontab_file(tmp_path / "cron"))
