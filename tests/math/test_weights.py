import math

import numpy as np
import pytest
import tensorflow as tf

import tfper
from tests.support.buffers import run_in


@pytest.mark.parametrize(
    ("probabilities", "beta", "expected"),
    [
        ([0, 0.1, 0.4], 1, [0, 1, 0.25]),
        ([0, 0.1, 0.4], 0, [0, 1, 1]),
        ([0, 0.1, 0.4], math.nan, [0, 1, 0.25]),
        ([0, 0.1, 0.4], math.inf, [0, 1, 0]),
        ([0, 0, 0], 0.5, [0, 0, 0]),
        ([1e-30, 1, math.nan], 0.1, [1, 1e-3, 0]),
    ],
)
def test_weights_and_their_gradients(mode, probabilities, beta, expected):
    def weigh(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            weights = tfper.importance_weights(*inputs)
        return weights, tape.gradient(weights, inputs)

    inputs = tf.constant(probabilities, tf.float32), tf.constant(beta, tf.float32)
    weights, gradients = run_in(mode, weigh)(*inputs)
    np.testing.assert_allclose(weights, expected, rtol=1e-5)
    assert math.isinf(beta) or all(np.isfinite(gradient).all() for gradient in gradients)


def test_weights_take_lists_and_a_callable():
    np.testing.assert_allclose(
        tfper.importance_weights([0, 0.1, 0.4], lambda: 0.5), [0, 1, 0.5], 1e-6
    )


def test_sequence_priority(mode):
    priority = run_in(mode, tfper.sequence_priority)
    np.testing.assert_allclose(priority([[1, -3]]), [2.9], rtol=1e-6)
    errors = np.float32([[1, 3, math.nan], [5, 5, 5]])
    np.testing.assert_allclose(priority(errors, np.int32([[1, 1, 0], [0, 0, 0]]), 0.5), [2.5, 0])


@pytest.mark.parametrize(
    ("arguments", "name"), [(([1.0],), "errors"), (([[1]], [1]), "mask"), (([[1]], None, 2), "eta")]
)
def test_sequence_priority_names_a_bad_argument(arguments, name):
    with pytest.raises(ValueError, match=name):
        tfper.sequence_priority(*arguments)
