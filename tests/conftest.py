import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.cast import by_seed
from support.scripted_server import ScriptedServer

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Tests run side by side, and threads that spin while they wait would take the others' cores.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the benchmark data in ../shared/data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Keeps the secrets of the tests' configs out of the home folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def postgres():
    from support.postgres import Postgres, programs

    if not programs():
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGPASSWORD", server.password)
        yield server


@pytest.fixture
def server():
    with ScriptedServer(by_seed) as server:
        yield server


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since some test is nearly always waiting, as for SLURM."""
    return (yield) + 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no core stands idle at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs everything, so a skip there hides a test that should have run."""
    report = yield
    if report.skipped and os.environ.get("ROLLMILL_FORBID_SKIPS") and not item.get_closest_marker("opt_in"):
        report.outcome = "failed"
        report.longrepr = f"only opt-in tests may skip in CI: {report.longrepr}"
    return report
