"""Inserts a boundary frame after each end, for `final_observations=True`. With two rows:

steps    a0  a1T a2     b0  b1  b2
frames   a0  a1T B  a2  b0  b1  b2
"""

import tensorflow as tf

from tfper._xla import ops, scatters


class Boundaries:
    """Spreads rows of steps over rows twice as long. Values are flat vectors, row after row."""

    def __init__(self, ends: tf.Tensor, steps: tf.Tensor) -> None:
        """Takes `[rows, length]` ends, and how many steps of each row are real."""
        rows, length = ends.shape.as_list()
        real = tf.range(length) < steps[:, None]
        ends &= real
        ends_so_far = ops.scan_columns(tf.add, tf.cast(ends, tf.int32), identity=0)
        self.steps = steps + ends_so_far[:, -1]
        """How many frames each row has, boundary frames included."""

        # The last frame that a step brings is its boundary frame if it has one, and else itself.
        lasts = tf.range(rows)[:, None] * 2 * length + tf.range(length) + ends_so_far
        lasts = tf.reshape(lasts, [-1])
        ends = tf.reshape(ends, [-1])
        sources = tf.range(rows * length)
        empty = tf.zeros([2 * rows * length], tf.int32)
        self._sources = scatters.scatter(empty, lasts - tf.cast(ends, tf.int32), sources)
        self._sources = scatters.scatter(self._sources, lasts, sources, ends)
        self._is_boundary = scatters.scatter(empty, lasts, tf.cast(ends, tf.int32)) > 0

    def insert(self, values: tf.Tensor, finals: tf.Tensor | None = None) -> tf.Tensor:
        """Returns a value for each frame. A boundary frame gets its step's `finals`, or zeros."""
        spread = tf.gather(values, self._sources)
        others = tf.zeros_like(spread) if finals is None else tf.gather(finals, self._sources)
        return ops.where_rows(self._is_boundary, others, spread)
