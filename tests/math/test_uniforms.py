import tensorflow as tf

from tests.support.buffers import run_in, same_bits
from tfper._math import uniforms


def test_numbers_made_ahead_are_those_made_on_demand():
    seed, counter = tf.constant(7, tf.int64), tf.constant([3, 0], tf.int64)

    def levels(rows):
        make = uniforms.by_level(seed, counter, 5, tf.range(rows), 4096, tf.float32)
        return tf.stack([make(tf.constant(level)) for level in range(5)])

    few, many = (run_in("xla", levels)(rows) for rows in (64, 4096))
    assert same_bits(few, many[:, :64])
    assert len(set(few.numpy().flat)) == 5 * 64
