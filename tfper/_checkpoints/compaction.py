"""Leaves the unused slots of a shard's arrays out of a checkpoint, and puts them back as zeros.

An array is saved as two tensors. The first has the array's own name, and is the run of slots that
all environments have filled. It shares the variable's memory. The second, `<name>_rest`, is a copy
of the other slots in use, of which there are none if all environments are equally long:

    environment   0  1  2 | 0  1  2 | 0  1  2 | 0  1  2
    in use        x  x  x | x  .  x | x  .  . | .  .  .
    saved in      --run-- | r     r | r       |

TensorFlow's `MaxShardSizePolicy` loses empty tensors. So the run has at least one slot, and the
rest begins with a spare row.
"""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tfper._shard.shard import Shard
from tfper._state.checkpoint import Tensors
from tfper._xla import StateVariable

REST = "_rest"
_ALIGNMENT = 64
"""TensorFlow copies a slice unless it ends at a multiple of this many bytes."""


def dtypes(shard: Shard) -> dict[str, tf.DType]:
    """Returns the names and types of the tensors that `compact` makes."""
    saved = shard.variables.saved
    rests = {name + REST: variable.dtype for name, variable in saved.items() if variable.rows}
    return {name: variable.dtype for name, variable in saved.items()} | rests


def compact(shard: Shard, values: Tensors) -> Tensors:
    """Returns what a checkpoint holds of the values of a shard's saved variables."""
    tensors = dict(values)
    for name, variable in shard.variables.saved.items():
        if variable.rows:
            run, rest = _rows_to_save(shard, variable, values["adds"])
            rows = tf.reshape(values[name], [variable.rows, variable.size // variable.rows])
            tensors[name] = values[name][:run]
            tensors[name + REST] = tf.gather(rows, rest)
    return tensors


def expand(shard: Shard, tensors: Tensors) -> Tensors:
    """Undoes `compact`. It works on the host, since an accelerator may lack the memory."""
    values = {}
    with tf.device("CPU:0"):
        for name, variable in shard.variables.saved.items():
            value = tensors[name]
            if variable.rows:
                run = tf.reshape(value, [-1, variable.size // variable.rows])
                ranges = _ranges(shard, variable, tensors["adds"])
                at = _rows_past(tf.shape(run, tf.int64)[0], ranges)
                rows = _joiner(variable.dtype)(run, variable.rows, at, tensors[name + REST][1:])
                value = tf.reshape(rows, variable.shape)
            values[name] = tf.ensure_shape(value, variable.shape)
    return values


def _rows_to_save(
    shard: Shard, variable: StateVariable, adds: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns where the run ends on the variable's first axis, and the rows of the rest."""
    step = _ALIGNMENT // math.gcd(_ALIGNMENT, variable.size // variable.rows * variable.dtype.size)
    with tf.device("CPU:0"):
        ranges = _ranges(shard, variable, adds)
        _, filled = ranges[0]
        common = tf.maximum(tf.reduce_min(filled) * tf.size(filled, tf.int64), 1)
        run = tf.minimum(-(-common // step) * step, variable.rows)
        return run * (variable.shape[0] // variable.rows), tf.pad(_rows_past(run, ranges), [[1, 0]])


_Ranges = list[tuple[tf.Tensor, tf.Tensor]]
"""Pairs of vectors `(start, stop)`, with a range of steps for each environment."""


def _ranges(shard: Shard, variable: StateVariable, adds: tf.Tensor) -> _Ranges:
    """Returns the steps of the ring that are in use. The first range starts at step 0."""
    count = shard.options.batch_size
    length = shard.options.max_length
    adds = tf.broadcast_to(adds, [count])
    if variable.is_sorted:  # It has at most a row for each frame, and no environments.
        frames = tf.reduce_sum(tf.minimum(adds, length), keepdims=True)
        return [(0 * frames, frames)]
    # The images of stacks have a longer ring, at whose end lie the older images of a first frame.
    filled = tf.minimum(adds, variable.rows // count)
    end = variable.rows // count * tf.sign(adds)
    return [(0 * filled, filled), (tf.maximum(filled, length), end)]


def _rows_past(run: tf.Tensor, ranges: _Ranges) -> tf.Tensor:
    """Returns the rows that are in use, but not among the first `run`."""
    rows = []
    for start, stop in ranges:
        count = tf.size(start, tf.int64)
        offsets = tf.range(count)
        start = tf.maximum(start, (run - offsets + count - 1) // count)
        rows.append(tf.ragged.range(start * count + offsets, stop * count, count).flat_values)
    return tf.concat(rows, 0)


@functools.cache
def _joiner(dtype: tf.DType) -> Callable[..., tf.Tensor]:
    """Returns a function that pads a run and writes the rest into it, in place as a graph can."""

    def join(run: tf.Tensor, count: tf.Tensor, at: tf.Tensor, rest: tf.Tensor) -> tf.Tensor:
        def pad() -> tf.Tensor:
            return tf.pad(run, [[0, count - tf.shape(run, tf.int64)[0]], [0, 0]])

        has_rest = tf.size(at) > 0
        return tf.cond(has_rest, lambda: tf.tensor_scatter_nd_update(pad(), at[:, None], rest), pad)

    rows = tf.TensorSpec(None, dtype)
    scalar = tf.TensorSpec([], tf.int64)
    vector = tf.TensorSpec([None], tf.int64)
    return tf.function(join, [rows, scalar, vector, rows], autograph=False)
