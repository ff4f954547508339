"""Uniform random numbers that are the same on every device."""

import numpy as np
import tensorflow as tf

from tfper._types import Size
from tfper._xla import ops

Uniforms = ops.Function
"""Maps a level to a number in `(0, 1]` for each row."""

_MOST_ON_DEMAND = 256
"""For more rows all numbers are made ahead. TensorFlow 2.15 would wake threads per level."""


def by_level(
    seed: tf.Tensor, counter: tf.Tensor, depth: int, rows: tf.Tensor, count: Size, dtype: tf.DType
) -> Uniforms:
    """Returns the random numbers with which some `rows` of a batch of `count` descend a tree.

    They are fixed by the int64 `seed` and the two int64 in `counter`. Philox costs more per number
    than a level of the descent does. So it gives only 64 fresh bits, and these are the key of two
    rounds of an integer hash of each number's position.
    """
    key = ops.materialize_on_cpu(_philox(seed, counter)[:2])

    def make(level: tf.Tensor) -> tf.Tensor:
        bits = _mix(_mix(tf.cast(level * count + rows, tf.uint32) ^ key[0]) + key[1])
        return (tf.cast(tf.bitcast(_shift(bits, 1), tf.int32), dtype) + 0.5) * 2.0**-31

    if (rows.shape.num_elements() or 0) <= _MOST_ON_DEMAND:
        return make
    table = ops.materialize(make(tf.range(depth)[:, None]))
    return lambda level: tf.gather(table, level)


def below(seed: tf.Tensor, counter: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """Returns an int32 in `[0, count)`, from bits that `by_level` leaves unused."""
    high, low = tf.unstack(tf.cast(_shift(_philox(seed, counter)[2:], 1), tf.int64))
    return tf.cast(tf.truncatemod(high * np.int64(2**31) + low, tf.cast(count, tf.int64)), tf.int32)


def _philox(seed: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    key = tf.bitcast([seed], tf.uint64)
    counter = tf.bitcast(counter, tf.uint64)
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[4], key=key, counter=counter, alg=tf.random.Algorithm.PHILOX.value, dtype=tf.uint32
    )


def _mix(bits: tf.Tensor) -> tf.Tensor:
    """A bijection in which each input bit reaches all output bits, with MurmurHash3's constants."""
    bits = (bits ^ _shift(bits, 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ _shift(bits, 13)) * np.uint32(0xC2B2AE35)
    return bits ^ _shift(bits, 16)


def _shift(bits: tf.Tensor, places: int) -> tf.Tensor:
    return tf.bitwise.right_shift(bits, tf.constant(places, tf.uint32))
