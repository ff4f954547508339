import collections
import functools
import gc
import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Most tests spend their time compiling tiny programs. This skips LLVM's optimizations, and leaves
# the HLO as it is. Processes that tests start do not inherit it, and CI also runs without it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import pytest
import tensorflow as tf
import tf_keras

from tests.support.fresh_workers import FreshWorkerScheduling
from tfper._adding import adder
from tfper._xla import programs

# Tracing makes millions of objects that stay alive, and the collector would visit them often.
gc.set_threshold(200_000, 20, 100)
# The tests use more kinds of buffer than the package keeps programs for.
programs.shared_traces = functools.cache(programs.shared_traces.__wrapped__)

(_cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 4)


# The time of a run follows the number of programs that it traces and compiles.
_programs = collections.Counter()
_trace = programs.Programs._trace


def _counted_trace(self, program, *arguments):
    _programs["traced"] += 1
    return _trace(self, program, *arguments)


programs.Programs._trace = _counted_trace


def pytest_sessionfinish(session):
    getattr(session.config, "workeroutput", {})["programs"] = _programs["traced"]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _programs["traced"] += getattr(node, "workeroutput", {}).get("programs", 0)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return FreshWorkerScheduling(config, log)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{_programs['traced']} programs of trees and buffers were traced")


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


@pytest.fixture(autouse=True)
def _fresh_global_step():
    """Agents share TensorFlow's global step, which may be left from a test's strategy."""
    tf.compat.v1.get_default_graph().clear_collection(tf.compat.v1.GraphKeys.GLOBAL_STEP)


@pytest.fixture(autouse=True)
def _seeded():
    """Initial weights and unseeded buffers are the same in every run and order of the tests."""
    tf_keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _collected():
    """What outlives a test is mostly traces. The collector need not visit them again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def retrace(monkeypatch):
    """Gives a test that patches programs a cache of its own, which it empties when called."""
    own = functools.cache(lambda kind: {})
    monkeypatch.setattr(programs, "shared_traces", own)
    return own.cache_clear


@pytest.fixture
def short_blocks(monkeypatch):
    """Has even a short sequence added in several blocks."""
    monkeypatch.setattr(adder, "_BLOCK_FRAMES", 1)


@pytest.fixture(params=["eager", pytest.param("graph", marks=pytest.mark.slow), "xla"])
def mode(request):
    """For tests of what differs between the modes. The program inside is the same in all."""
    return request.param
