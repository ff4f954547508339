"""Small operations on tensors, in the forms that XLA compiles well. Most of them need XLA.

Under XLA, `tf.gather` reads the nearest row for an index out of range.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfper._types import Nest, Shape
from tfper._xla import internals, tuning

Function = Callable[[tf.Tensor], tf.Tensor]
_ONE_THREAD_BYTES = 256 * 1024
_UNROLLED_ROWS = 16


def with_shape(value: tf.Tensor, shape: Shape) -> tf.Tensor:
    """Returns `value` itself, whose static shape now has what TensorFlow could not infer."""
    value.set_shape(shape)
    return value


def map_leaves(function: Callable[[Any], Any], nest: Nest) -> Nest:
    """Like `tf.nest.map_structure`, but None stays None."""
    return tf.nest.map_structure(lambda x: x if x is None else function(x), nest)


def where_rows(condition: tf.Tensor, then: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """Like `tf.where`, for a condition on the leading axes."""
    more = [None] * (otherwise.shape.rank - condition.shape.rank)
    return tf.where(condition[(..., *more)], then, otherwise)


def materialize(value: tf.Tensor) -> tf.Tensor:
    """Computes `value` once. XLA would otherwise repeat the work in each kernel that uses it."""
    return with_shape(internals.optimization_barrier(value)[0], value.shape)


def materialize_together(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """Like `materialize`. Whatever uses one of the results runs after all have been computed."""
    results = internals.optimization_barrier(*values)
    return [with_shape(x, value.shape) for x, value in zip(results, values, strict=True)]


def materialize_on_cpu(value: tf.Tensor) -> tf.Tensor:
    """Like `materialize`, for a cheap value. To an accelerator, the launch would cost more."""
    return materialize(value) if tuning.CURRENT.get().on_cpu else value


def gathered(gather: Callable[[], tf.Tensor], indices: tf.Tensor | None) -> tf.Tensor:
    """Like `materialize(gather())`, for a value that is gathered from a large array.

    XLA's CPU backend prices a gather by the array it reads, and so shares even a tiny one among
    threads, at ten times the cost of the work. It never shares an in-place write, so a small
    value is computed straight into a scratch array. The spare row keeps that write from being
    simplified away.

    That write also stands in for the barrier that TensorFlow 2.15 ignores. Without it, the gather
    may be fused with an earlier or a later write of its array, which XLA then copies.

    TensorFlow 2.18 to 2.21 fuse even that write into its reader. There it goes into a branch on the
    first of `indices`, which is always taken. A `gather` that ends in a loop needs no `indices`.
    """
    current = tuning.CURRENT.get()
    value = gather()
    size = value.shape.num_elements()
    if not current.on_cpu or not size or size * value.dtype.size > _ONE_THREAD_BYTES:
        return materialize(value)
    scratch = materialize(tf.zeros([value.shape[0] + 1, *value.shape[1:]], value.dtype))
    if not current.gathers_in_branch or indices is None:
        return materialize(write_run(scratch, 0, value))[:-1]
    always = tf.not_equal(tf.reshape(indices, [-1])[0], tf.constant(tf.int32.max, indices.dtype))
    return tf.cond(always, lambda: write_run(scratch, 0, gather()), lambda: scratch)[:-1]


def read_run(array: tf.Tensor, start: tf.Tensor, length: int) -> tf.Tensor:
    """Returns `array[start : start + length]`. The run must lie inside it."""
    shape = [length, *array.shape[1:]]
    starts = [start] + [0] * (len(shape) - 1)
    return with_shape(internals.dynamic_slice(array, starts, shape), shape)


def read_runs(array: tf.Tensor, starts: tf.Tensor, width: int) -> tf.Tensor:
    """Returns the `[n, width]` runs of a vector that begin at `starts`. They must lie inside it."""
    if not tuning.CURRENT.get().on_cpu:  # Only a CPU gains from one index for each run.
        return tf.gather(array, starts[:, None] + tf.range(width))
    runs = internals.gather_runs(array, starts[:, None], width)
    return with_shape(runs, [starts.shape.as_list()[0], width])


def write_run(array: tf.Tensor, start: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Replaces consecutive rows of `array`, from `start` on. The run must lie inside it."""
    result = internals.dynamic_update_slice(array, values, [start] + [0] * (array.shape.rank - 1))
    return with_shape(result, array.shape)


def fold_rows(combine: Callable[[Nest, Nest], Nest], rows: Nest) -> Nest:
    """Combines the rows of a nest of arrays in their order, by an associative function.

    A few rows are unrolled, which XLA fuses with what comes before and after. It would make a
    kernel of its own of a reduction, and a slow one of a cumulative product.
    """

    def part(index: int | slice) -> Nest:
        return tf.nest.map_structure(lambda x: x[index], rows)

    count = int(tf.nest.flatten(rows)[0].shape[0])
    if count <= _UNROLLED_ROWS:
        return functools.reduce(combine, map(part, range(count)))
    pairs = fold_rows(combine, combine(part(slice(0, count - 1, 2)), part(slice(1, None, 2))))
    return combine(pairs, part(-1)) if count % 2 else pairs


def scan_columns(
    combine: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], values: tf.Tensor, identity: int
) -> tf.Tensor:
    """Returns a running sum or maximum along each row of a matrix.

    Each pass doubles the number of columns that are combined. XLA's own cumsum can be quadratic.
    """
    shift = 1
    while shift < values.shape[1]:
        earlier = tf.pad(values[:, :-shift], [[0, 0], [shift, 0]], constant_values=identity)
        values = materialize(combine(values, earlier))
        shift *= 2
    return values
