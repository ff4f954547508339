"""The children of a batch of nodes, and the choice among them that never falls on a zero."""

import itertools

import tensorflow as tf

from tfper._xla import ops

_Choice = tuple[tf.Tensor, tf.Tensor]
_MOST_NARROW = 8
_BITS_OF_ONE = 0x3F800000


class Children:
    """The masses of the children of `[n]` parents. `child` is always an index into their level."""

    def __init__(self, masses: tf.Tensor) -> None:
        self._masses = tf.unstack(masses, axis=1)
        *self._edges, self.total = itertools.accumulate(self._masses)

    def choose(self, parent: tf.Tensor, point: tf.Tensor, limit: tf.Tensor) -> _Choice:
        """Returns the child that owns `point`, and the mass of the siblings before that child.

        The point is first forced into `[0, limit)`. With `limit` at most the total, the child is
        positive if any is.
        """
        # Non-negative floats are ordered like their bits, and integers have no NaN to pass a bound.
        bits = tf.int64 if point.dtype == tf.float64 else tf.int32
        bounded = tf.maximum(tf.minimum(tf.bitcast(point, bits), tf.bitcast(limit, bits) - 1), 0)
        find = self._count_edges if len(self._masses) <= _MOST_NARROW else self._last_begun
        return find(parent, tf.bitcast(bounded, point.dtype))

    def _count_edges(self, parent: tf.Tensor, point: tf.Tensor) -> _Choice:
        """Counts the running sums that the point has passed, which is the fastest on a CPU.

        The chosen child's running sum is above the point and the one before it is not. The two sums
        differ, so that child is not zero.
        """
        passed = [tf.cast(edge <= point, tf.int32) for edge in self._edges]
        child = ops.materialize(sum(passed, parent * len(self._masses)))
        # On a test of integers, TensorFlow 2.15 would branch, which is hard to predict. So
        # the child's place among its siblings goes into the last bits of a float.
        place = tf.bitcast(child & (len(self._masses) - 1) | _BITS_OF_ONE, tf.float32)
        places = [1 + k * 2.0**-23 for k in range(len(self._edges))]
        masses = [tf.where(place > own, self._masses[k], 0) for k, own in enumerate(places)]
        return child, ops.materialize(sum(masses[1:], masses[0]))

    def _last_begun(self, parent: tf.Tensor, point: tf.Tensor) -> _Choice:
        """Takes the last positive child that starts at or before the point, in one launch on a GPU.

        The first positive child starts at exactly zero. So the choice is positive however an
        accelerator's compiler reorders and rounds the running sums.
        """
        place = tf.zeros_like(parent)
        before = tf.zeros_like(point)
        for k, (mass, start) in enumerate(zip(self._masses[1:], self._edges, strict=True), 1):
            taken = (mass > 0) & (start <= point)
            place = tf.where(taken, k, place)
            before = tf.where(taken, start, before)
        return parent * len(self._masses) + place, before
