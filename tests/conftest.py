import collections
import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Most tests spend their time compiling tiny programs. This skips LLVM's optimizations, and leaves
# the HLO as it is. Processes that tests start do not inherit it, and CI also runs without it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import pytest

from tests.support.fresh_workers import FreshWorkerScheduling


def pytest_configure(config):
    """The process that only hands out tests saves the time and memory of loading TensorFlow."""
    config.traced_programs = 0
    if hasattr(config, "workerinput") or not config.getoption("numprocesses"):
        config.pluginmanager.import_plugin("tests.support.fixtures")


def pytest_sessionfinish(session):
    getattr(session.config, "workeroutput", {})["programs"] = session.config.traced_programs


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.traced_programs += getattr(node, "workeroutput", {}).get("programs", 0)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return FreshWorkerScheduling(config, log)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(
        f"{config.traced_programs} programs of trees and buffers were traced"
    )


def pytest_addoption(parser):
    parser.addoption(
        "--first-cases",
        action="store_true",
        help="Of the slow cases, keep only the first of each test that has no quick case.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    tests = collections.defaultdict(list)
    for item in items:
        cases = tests[item.nodeid.split("[")[0]]
        if cases and item.get_closest_marker("variants"):
            item.add_marker("slow")
        cases.append(item)
    if config.getoption("first_cases"):
        kept = [item for cases in tests.values() for item in _first_cases(cases)]
        config.hook.pytest_deselected(items=[*{*items} - {*kept}])
        items[:] = kept


def _first_cases(cases):
    if cases[0].get_closest_marker("every_case"):
        return cases
    return [case for case in cases if not case.get_closest_marker("slow")] or cases[:1]
