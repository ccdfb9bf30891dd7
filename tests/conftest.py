import os
import signal

import pytest
from hypothesis import settings

from harness import Lab

# Threads that spin while they wait make a job ten times as slow when another test has the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# pytest imports readline, which exports a width of 80 to the workers. Tables would then wrap inside the words that
# tests look for.
os.environ.pop("COLUMNS", None)
# A shell ignores Ctrl-C for what it runs in the background, and the lab would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails, as in CI")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _unskipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _unskipped((yield), collector.config)


def _unskipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("runs"))
