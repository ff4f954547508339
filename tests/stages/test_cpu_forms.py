"""The forms for XLA on a CPU have the values of TensorFlow's own kernels."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import buffers
from tests.support.stages import AsStage
from tfper._xla import internals

pytestmark = pytest.mark.skipif(buffers.FOR_ACCELERATOR, reason="Only a CPU gets these forms.")


def with_gradients(function, in_branch=False):
    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = function(*inputs)
        factors = tf.reshape(tf.range(tf.size(result)) % 7 - 3, result.shape)
        return [result, *tape.gradient(result, inputs, tf.cast(factors, tf.float32))]

    def run_in_branch(*inputs):
        def checked():
            return [tf.debugging.check_numerics(x, "") for x in run(*inputs)]

        return tf.cond(tf.reduce_max(inputs[0]) < 9, checked, checked)

    return run_in_branch if in_branch else run


def ops_of_exact_copy(function, *shapes):
    """The inputs are small integers. So sums are exact in any order, and maxima often tie."""
    random = np.random.default_rng(0)
    inputs = [tf.constant(random.integers(-2, 3, shape), tf.float32) for shape in shapes]
    stage = AsStage(function, *inputs, jit_compile=True)
    for ours, theirs in zip(stage(*inputs), function(*inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    return stage.ops()


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(
    ("size", "strides"), [((3, 3), (1, 1)), ((4, 3), (2, 3)), ((5, 2), (3, 1)), ((1, 2), (2, 4))]
)
def test_a_convolution_in_a_branch(size, strides, padding):
    function = with_gradients(lambda x, k: tf.nn.conv2d(x, k, strides, padding), in_branch=True)
    ops = ops_of_exact_copy(function, [2, 12, 11, 3], [*size, 3, 5])
    assert not {"Conv2DBackpropInput", "Conv2DBackpropFilter"} & set(ops)


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_a_convolution_with_wide_blocks(padding):
    function = with_gradients(lambda x, k: tf.nn.conv2d(x, k, 4, padding))
    ops = ops_of_exact_copy(function, [2, 42, 39, 4], [8, 8, 4, 64])
    assert ("Conv2DBackpropFilter" not in ops) == internals.HAS_FAST_CPU_LIBRARY


def test_a_dilated_convolution_is_left_alone():
    def convolve(images, kernel):
        gradients = images[:, :2, :2]
        options = {"strides": [1] * 4, "padding": "VALID", "dilations": [1, 2, 2, 1]}
        return tf.compat.v1.nn.conv2d_backprop_input(images.shape, kernel, gradients, **options)

    inputs = tf.ones([1, 6, 6, 64]), tf.ones([3, 3, 64, 64])
    assert "Conv2DBackpropInput" in AsStage(convolve, *inputs, jit_compile=True).ops()


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(("size", "strides"), [(2, 2), (3, 2), ((3, 2), (1, 3))])
def test_max_pooling_gives_the_gradient_to_the_first_of_equal_pixels(size, strides, padding):
    function = with_gradients(lambda x: tf.nn.max_pool2d(x, size, strides, padding))
    assert "MaxPoolGrad" not in ops_of_exact_copy(function, [2, 9, 10, 3])


@pytest.mark.parametrize("width", [8, 1024])
def test_the_gradients_of_a_product_transpose_ahead_of_it(width):
    ops = ops_of_exact_copy(with_gradients(tf.matmul), [4, width], [width, 512])
    transposes = {8: 1, 1024: 3}[width]
    assert ops.count("Transpose") == (transposes if internals.HAS_FAST_CPU_LIBRARY else 0)
