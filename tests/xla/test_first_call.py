"""A program's first eager call runs on another thread, and is like any other call."""

import gc
import threading

import pytest
import tensorflow as tf

from tfper._xla import internals


def direct_call(function):
    trace = tf.function(function, jit_compile=True).get_concrete_function(tf.TensorSpec(None))
    call = internals.DirectCall(trace)
    return lambda x: call([tf.convert_to_tensor(x), *trace.captured_inputs], eager=True)


def test_only_the_first_call_is_handed_to_another_thread(monkeypatch):
    modes, execute = [], internals.pywrap_tfe.TFE_Py_Execute

    def spy(*arguments):
        modes.append(tf.config.experimental.get_synchronous_execution())
        return execute(*arguments)

    call, one = direct_call(lambda x: x + 1), tf.constant(1.0)
    monkeypatch.setattr(internals.pywrap_tfe, "TFE_Py_Execute", spy)
    assert [float(call(one)) for _ in range(3)] == [2, 2, 2]
    assert modes == [False, True, True]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_first_call_raises_once_and_spoils_nothing():
    total = tf.Variable([0.0, 0.0])
    call = direct_call(lambda x: total.assign_add(tf.reshape(x, [2])))
    with pytest.raises(tf.errors.InvalidArgumentError):
        call([1.0, 2.0, 3.0])
    gc.collect()
    assert tf.config.experimental.get_synchronous_execution()
    assert call([1.0, 2.0]).numpy().tolist() == [1, 2]


def test_a_first_call_keeps_its_place_among_asynchronous_ops():
    total, results = tf.Variable(0.0), []
    call = direct_call(lambda x: total.assign(total * x))

    def work():  # The mode is the thread's own.
        tf.config.experimental.set_synchronous_execution(False)
        total.assign(tf.reduce_mean(tf.ones([500, 500]) @ tf.ones([500, 500])))
        call(2.0)
        results.extend([float(total + 1), tf.config.experimental.get_synchronous_execution()])

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert results == [1001, False]
