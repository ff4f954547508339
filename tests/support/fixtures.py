"""The plugin that sets up TensorFlow in each process that runs tests."""

import ctypes
import functools
import gc
import sys

import pytest
import tensorflow as tf
import tf_keras

from tfper._adding import adder
from tfper._xla import programs

# Tracing makes millions of objects that stay alive, and the collector would visit them often.
gc.set_threshold(200_000, 20, 100)
# The tests use more kinds of buffer than the package keeps programs for.
programs.shared_traces = functools.cache(programs.shared_traces.__wrapped__)

(_cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 4)


def pytest_configure(config):
    """The time of a run follows the number of programs that it traces and compiles."""
    trace = programs.Programs._trace

    def counted_trace(*arguments):
        config.traced_programs += 1
        return trace(*arguments)

    programs.Programs._trace = counted_trace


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
    if sys.platform == "linux":  # Compiling leaves holes in the heap.
        ctypes.CDLL(None).malloc_trim(0)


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
