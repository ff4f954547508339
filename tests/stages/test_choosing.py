"""The rules of `jit_compile="auto"` on a CPU."""

import pytest
import tensorflow as tf

from tests.support import buffers
from tests.support.stages import AsStage
from tfper._xla import internals

pytestmark = pytest.mark.skipif(buffers.FOR_ACCELERATOR, reason="The rules are for a CPU.")
IMAGES = tf.TensorSpec([2, 8, 8, 4])
ONLY_ON_OLD_VERSIONS = None if internals.HAS_FAST_CPU_LIBRARY else "large products"


def gradient_of(function):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x)
        return tape.gradient(result, x)

    return gradient


def convolve(x):
    return tf.nn.conv2d(x, tf.ones([3, 3, 4, 4]), 1, "SAME")


def sparse_update(rows):
    table = tf.Variable(tf.zeros([rows, 8]))
    return lambda x: table.scatter_add(tf.IndexedSlices(x[0, :, :, 0], tf.range(8)))[0]


def product(dtype, size=500):
    """With the size 500, it has 0.25 GFLOP."""
    shape = [size, size]
    return lambda x: tf.fill(shape, tf.cast(x[0, 0, 0, 0], dtype)) @ tf.ones(shape, dtype)


def loop_with_weights(size):
    weights = tf.Variable(tf.zeros([size, size]))
    return lambda x: tf.map_fn(lambda row: row + tf.reduce_sum(weights), x)


def loop_with_matrix(size):
    """So do Keras' recurrent layers, inside a call."""
    weights = tf.Variable(tf.zeros([size, size]))
    run = tf.function(lambda x, matrix: tf.map_fn(lambda row: row + tf.reduce_sum(matrix), x))
    return lambda x: run(x, weights.read_value())


def large_convolution(dtype):
    def function(x):
        images = tf.cast(tf.tile(x, [1, 8, 8, 8]), dtype)
        return tf.nn.conv2d(images, tf.ones([3, 3, 32, 32], dtype), 1, "SAME")

    return function


def kernel_gradient(outputs, stride=1):
    """The convolution has that many outputs, and too few FLOPs to count as a large product."""

    def function(x):
        images = tf.fill([outputs // 100, 10 * stride, 10 * stride, 1], x[0, 0, 0, 0])
        gradient = gradient_of(lambda kernel: tf.nn.conv2d(images, kernel, stride, "SAME"))
        return gradient(tf.ones([3, 3, 1, 1]))

    return function


CASES = {
    "convolution": (lambda: gradient_of(convolve), None),
    "max_pooling": (lambda: gradient_of(lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME")), None),
    "tiled_average": (lambda: gradient_of(lambda x: tf.nn.avg_pool2d(x, 2, 2, "SAME")), None),
    "average": (lambda: gradient_of(lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME")), "AvgPoolGrad"),
    "in_loop": (lambda: gradient_of(lambda x: tf.map_fn(convolve, x[None])), "in a loop"),
    "small_table": (lambda: sparse_update(8), None),
    "large_table": (lambda: sparse_update(2**15), "whole table"),
    "large_table_in_call": (lambda: tf.function(sparse_update(2**15)), "whole table"),
    "large_convolution": (lambda: large_convolution(tf.float32), ONLY_ON_OLD_VERSIONS),
    "many_outputs": (lambda: kernel_gradient(500_000), None),
    "large_matrix_in_loop": (lambda: loop_with_matrix(256), ONLY_ON_OLD_VERSIONS),
    "small_product": (lambda: product(tf.float32, 400), None),
    "product": (lambda: product(tf.float32), ONLY_ON_OLD_VERSIONS),
    "bfloat16": (lambda: product(tf.bfloat16), None),
    "small_loop": (lambda: loop_with_weights(8), None),
    "large_loop": (lambda: loop_with_weights(256), ONLY_ON_OLD_VERSIONS),
    "print": (lambda: lambda x: (tf.print(x), x)[1], "lacks the op"),
    "index": (lambda: lambda x: x[tf.argmax(x[:, 0, 0, 0])], "StridedSlice needs a constant"),
    "index_in_branch": (
        lambda: (
            lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: x[tf.argmax(x[:, 0, 0, 0])], lambda: x[0])
        ),
        "StridedSlice needs a constant",
    ),
    "shape": (lambda: lambda x: tf.reshape(x, [tf.shape(x[x > 0])[0], -1]), None),
}


def check_choice(function, reason):
    kernels = AsStage(function, tf.zeros(IMAGES.shape)).kernels
    assert kernels.xla == (reason is None)
    assert reason is None or reason in kernels.reason


@pytest.mark.parametrize("name", CASES)
def test_xla_runs_a_stage_unless_there_is_a_reason(name, monkeypatch):
    monkeypatch.setattr(internals, "uses_onednn", lambda dtype: False)
    make, reason = CASES[name]
    check_choice(make(), reason)


BOTH_TYPES = [tf.float32, tf.bfloat16]
CASES_WITH_ONEDNN = {
    "few_outputs": (kernel_gradient(490_000), BOTH_TYPES, None),
    "many_outputs": (kernel_gradient(500_000), BOTH_TYPES, "oneDNN"),
    "few_strided_outputs": (kernel_gradient(990_000, stride=2), BOTH_TYPES, None),
    "many_strided_outputs": (kernel_gradient(1_000_000, stride=2), BOTH_TYPES, "oneDNN"),
    "convolution": (large_convolution(tf.float32), BOTH_TYPES, ONLY_ON_OLD_VERSIONS),
    "bfloat16": (large_convolution(tf.bfloat16), BOTH_TYPES, ONLY_ON_OLD_VERSIONS or "oneDNN"),
    "bfloat16_that_the_cpu_lacks": (large_convolution(tf.bfloat16), [tf.float32], None),
    "bfloat16_product": (product(tf.bfloat16), BOTH_TYPES, ONLY_ON_OLD_VERSIONS),
}


@pytest.mark.parametrize("name", CASES_WITH_ONEDNN)
def test_onednn_gets_what_it_is_faster_at(name, monkeypatch):
    function, dtypes, reason = CASES_WITH_ONEDNN[name]
    monkeypatch.setattr(internals, "uses_onednn", lambda dtype: dtype in dtypes)
    check_choice(function, reason)


@pytest.mark.parametrize("dtype", BOTH_TYPES, ids=lambda dtype: dtype.name)
def test_it_is_known_whether_tensorflow_uses_onednn(dtype, tmp_path):
    convolve = tf.function(lambda images, kernel: tf.nn.conv2d(images, kernel, 1, "SAME"))
    arguments = tf.ones([2, 8, 8, 4], dtype), tf.ones([3, 3, 4, 4], dtype)
    assert (b"_Mkl" in profile(tmp_path, convolve, *arguments)) == internals.uses_onednn(dtype)


def profile(folder, function, *arguments):
    """Returns the bytes of a call's profile, which name its kernels."""
    with tf.profiler.experimental.Profile(str(folder)):
        function(*arguments)
    (trace,) = folder.rglob("*.xplane.pb")
    return trace.read_bytes()


def test_grappler_fuses_a_dense_layer_on_tensorflows_kernels(tmp_path):
    weights, bias = tf.Variable(tf.ones([4, 4])), tf.Variable(tf.ones([4]))
    rows = tf.ones([4, 4])
    stage = AsStage(
        lambda x: tf.nn.relu(tf.nn.bias_add(x @ weights, bias)), rows, jit_compile=False
    )
    assert b"FusedMatMul" in profile(tmp_path, stage, rows)
