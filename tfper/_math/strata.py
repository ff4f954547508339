"""Deals the strata of a batch out to its rows, so that any slice of the batch is a fair one."""

import itertools
import math

import tensorflow as tf

from tfper._xla import loops, ops

_GOLDEN = 40503
"""This is 0.618 * 2^16. Any number of steps of 0.618 of a circle are spread evenly around it."""
_CANDIDATES = 64
"""Among this many consecutive numbers, one is coprime with any given int32."""
_EUCLID_STEPS = 48
"""Euclid's algorithm takes at most this many steps on two int32."""


def of_rows(rows: tf.Tensor, count: int | tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Returns `(offset + rows * stride) % count`, for a stride that reaches each stratum once.

    With a uniform `offset` in `[0, count)`, each row is equally likely to get any stratum.
    """
    steps = tf.truncatemod(tf.cast(rows, tf.int64) * _stride(count), tf.cast(count, tf.int64))
    strata = tf.cast(steps, tf.int32) - ops.materialize_on_cpu(count - offset)
    return tf.where(strata < 0, strata + count, strata)


def _stride(count: int | tf.Tensor) -> int | tf.Tensor:
    """Returns the first number from 0.618 `count` on that is coprime with `count`."""
    if isinstance(count, int):
        return next(n for n in itertools.count(count * _GOLDEN >> 16) if math.gcd(n, count) == 1)
    count = tf.cast(count, tf.int64)
    candidates = count * _GOLDEN // 2**16 + tf.range(_CANDIDATES, dtype=tf.int64)

    def step(_: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
        a, b = tf.unstack(pairs)
        return tf.where(b > 0, tf.stack([b, tf.truncatemod(a, tf.maximum(b, 1))]), pairs)

    pairs = tf.stack([tf.fill([_CANDIDATES], count), candidates])
    divisors = loops.for_steps(0, _EUCLID_STEPS, step, pairs)[0]
    return tf.reduce_min(tf.where(tf.equal(divisors, 1), candidates, candidates[-1]))
