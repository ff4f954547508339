import math

import numpy as np
import pytest
import tensorflow as tf

import tfper
from tests.support.buffers import run_in


def test_a_return_stops_at_the_first_terminal(mode):
    def compute(rewards, terminated):
        with tf.GradientTape() as tape:
            tape.watch(rewards)
            returns, discounts = tfper.n_step_return(rewards, terminated, 0.5)
        return returns, discounts, tape.gradient(returns, rewards)

    rewards = tf.constant([[1, 2, 4], [1, 2, 4], [1, 2, math.nan], [8, math.inf, math.nan]])
    terminated = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 0, 0]], bool)
    returns, discounts, gradients = run_in(mode, compute)(rewards, terminated)
    assert returns.numpy().tolist() == [3, 3, 2, 8]
    assert discounts.numpy().tolist() == [0.125, 0, 0, 0]
    assert gradients.numpy().tolist()[2:] == [[1, 0.5, 0], [1, 0, 0]]


def test_a_gamma_of_zero_keeps_the_first_reward():
    assert np.ravel(tfper.n_step_return([[3, 5]], [[0, 0]], 0)).tolist() == [3, 0]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (([1], [0], 1), "rewards"),
        (([[1, 2]], [[0]], 1), "terminated"),
        (([[1]], [[0]], 2), "gamma"),
    ],
)
def test_a_bad_argument_is_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        tfper.n_step_return(*arguments)
