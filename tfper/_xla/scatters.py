"""Writes rows to scattered places of an array. It needs XLA."""

import math
from collections.abc import Callable

import tensorflow as tf

from tfper._xla import internals, loops, ops, tuning

_OPS = {
    None: tf.tensor_scatter_nd_update,
    tf.add: tf.tensor_scatter_nd_add,
    tf.maximum: tf.tensor_scatter_nd_max,
    tf.minimum: tf.tensor_scatter_nd_min,
}


def scatter(
    array: tf.Tensor,
    indices: tf.Tensor,
    rows: tf.Tensor,
    used: tf.Tensor | None = None,
    combine: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None,
) -> tf.Tensor:
    """Writes the `used` rows, or all. Their indices must be in range.

    `combine` merges an old value with a new one. Without it, duplicate indices must bring equal
    rows: no device has to agree with another on which one wins.
    """
    if not tuning.CURRENT.get().merged:
        return _OPS[combine](array, _dropping(indices, used), rows)
    # A merged kernel cannot hold the scatter op, so there it is a loop of single writes.
    count = int(indices.shape[0])
    width = math.gcd(count, tuning.CURRENT.get().writes_per_turn)
    vectors = [ops.materialize(x) for x in (indices, rows, used) if x is not None]

    def write(turn: tf.Tensor, array: tf.Tensor) -> tf.Tensor:
        parts = [tf.unstack(ops.read_run(x, turn * width, width)) for x in vectors]
        for index, row, *flag in zip(*parts, strict=True):
            new = row[None]
            if combine or flag:
                old = ops.read_run(array, index, 1)
                new = combine(old, new) if combine else new
                new = tf.where(flag[0], new, old) if flag else new
            array = ops.write_run(array, index, new)
        return array

    return loops.for_steps(0, tf.constant(count // width, tf.int32), write, array)


def scatter_runs(
    array: tf.Tensor, starts: tf.Tensor, runs: tf.Tensor, used: tf.Tensor | None
) -> tf.Tensor:
    """Like `scatter`, for runs of a vector, or starts of rows. It cannot be in a merged kernel."""
    return ops.with_shape(internals.scatter_runs(array, _dropping(starts, used), runs), array.shape)


def _dropping(indices: tf.Tensor, used: tf.Tensor | None) -> tf.Tensor:
    """Returns `[n, 1]` indices, with -1 for unused rows. XLA drops a write that is out of range."""
    return (indices if used is None else tf.where(used, indices, -1))[:, None]
