"""In a stage, each random op keeps its distribution and follows the seed."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tests.support.stages import AsStage

N = 4000
CONTINUOUS = {
    "uniform": (lambda: tf.random.uniform([N]), stats.uniform()),
    "half": (lambda: tf.random.uniform([3, 1333], dtype=tf.float16), stats.uniform()),
    "normal": (lambda: tf.random.normal([N], dtype=tf.float64), stats.norm()),
    "truncated": (lambda: tf.random.truncated_normal([N]), stats.truncnorm(-2, 2)),
    "gamma": (lambda: tf.random.gamma([N // 2], [3.0, 3.0]), stats.gamma(3)),
}
DISCRETE = {
    "integers": (lambda: tf.random.uniform([N], 1, 4, tf.int64), [0, 1, 1, 1]),
    "categorical": (lambda: tf.random.categorical(tf.math.log([[0.0, 1, 2, 5]]), N), [0, 1, 2, 5]),
    "shuffle": (lambda: tf.random.shuffle(tf.range(4 * N) // N)[:N], [1, 1, 1, 1]),
    "poisson": (lambda: tf.minimum(tf.random.poisson([N], 1.0, tf.int32), 2), [1, 1, np.e - 2]),
}


@pytest.mark.parametrize("name", CONTINUOUS | DISCRETE)
def test_each_op_keeps_its_distribution_and_follows_the_seed_on_both_kernels(name):
    function, wanted = (CONTINUOUS | DISCRETE)[name]
    draw, other = AsStage(function), AsStage(function, seed=1)
    twin = AsStage(function, jit_compile="auto" if name == "gamma" else False)
    first = np.ravel(draw())
    if name in CONTINUOUS:
        assert stats.kstest(first, wanted.cdf).pvalue > 1e-4
    else:
        counts, shares = np.bincount(first), np.divide(wanted, sum(wanted))
        assert stats.chisquare(counts[shares > 0], N * shares[shares > 0]).pvalue > 1e-4
    np.testing.assert_allclose(first, np.ravel(twin()), 1e-4, 1e-5)
    assert (first != np.ravel(draw())).any() and (first != np.ravel(other())).any()


def test_no_two_ops_turns_or_steps_share_their_numbers_and_both_kernels_draw_the_same():
    step = tf.Variable(np.int64(0))
    traced_before = tf.function(lambda: tf.random.uniform([8]))
    traced_before()

    def rows(function):
        return tf.map_fn(lambda _: function(), tf.zeros([3]))

    def draw():
        in_branch = tf.cond(step >= 0, traced_before, lambda: tf.zeros([8]))
        step.assign_add(1)
        numbers = traced_before(), traced_before(), in_branch, rows(lambda: rows(traced_before))
        return tf.concat([tf.reshape(x, [-1]) for x in numbers], 0)

    compiled, plain = (AsStage(draw, jit_compile=x, step=step) for x in (True, False))
    runs = np.array([compiled() for _ in range(3)])
    assert len(np.unique(runs)) == runs.size == 3 * 12 * 8
    for function in compiled, plain:
        step.assign(1)
        assert (function() == runs[1]).all()
