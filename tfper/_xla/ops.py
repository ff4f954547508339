"""Reads, writes and loops in the forms that XLA compiles well. The first two need XLA.

There, `tf.gather` reads the nearest row for an index out of range, and a scatter leaves it out.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2

from tfper._xla import tuning

DROP = -1
"""The index of a row that `scatter` leaves out."""

_ONE_THREAD_BYTES = 20 * 1024
_UNROLLED_STEPS = 8
_DISTINCT_KERNELS = 32


def materialize(value: tf.Tensor) -> tf.Tensor:
    """Computes `value` once. XLA would otherwise repeat the work in each kernel that uses it."""
    (result,) = xla.optimization_barrier(value)
    result.set_shape(value.shape)
    return result


def materialize_gathered(value: tf.Tensor) -> tf.Tensor:
    """Like `materialize`, for a value that is gathered from a large array.

    XLA's CPU backend prices a gather by the array it reads, and so shares even a tiny one among
    threads, at ten times the cost of the work. It never shares an in-place write, so a small
    value is computed straight into a scratch array. The spare row keeps that write from being
    simplified away.
    """
    size = value.shape.num_elements()
    if not tuning.CURRENT.get().on_cpu or not size or size * value.dtype.size > _ONE_THREAD_BYTES:
        return materialize(value)
    scratch = materialize(tf.zeros([value.shape[0] + 1, *value.shape[1:]], value.dtype))
    return materialize(write_run(scratch, 0, value))[:-1]


def running_sums(rows: tf.Tensor) -> tf.Tensor:
    """Returns the sums along each row up to each element, rounded in any order."""
    return tf.cumsum(rows, 1)


def read_run(array: tf.Tensor, start: tf.Tensor, length: int) -> tf.Tensor:
    """Returns `array[start : start + length]` of a vector. The run must lie inside it."""
    return tf.ensure_shape(xla.dynamic_slice(array, [start], [length]), [length])


def split_columns(rows: tf.Tensor, edges: list[int]) -> list[tf.Tensor]:
    """Returns the columns between each two edges.

    XLA compiles a kernel for each part, but equal kernels only once. So of many parts it is not
    told where they start, which leaves those of one width alike.
    """
    spans = list(itertools.pairwise(edges))
    if len(spans) <= _DISTINCT_KERNELS:
        return [rows[:, start:stop] for start, stop in spans]
    count, parts = rows.shape.as_list()[0], []
    for start, stop in spans:
        corner = [0, materialize(tf.constant(start, tf.int32))]
        parts.append(xla.dynamic_slice(rows, corner, [count or tf.shape(rows)[0], stop - start]))
        parts[-1].set_shape([count, stop - start])
    return parts


def write_run(array: tf.Tensor, start: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Replaces consecutive rows of `array`, from `start` on. The run must lie inside it."""
    result = xla.dynamic_update_slice(array, values, [start] + [0] * (array.shape.rank - 1))
    result.set_shape(array.shape)
    return result


def scatter(
    array: tf.Tensor,
    indices: tf.Tensor,
    rows: tf.Tensor,
    op: Callable[..., tf.Tensor] = tf.tensor_scatter_nd_update,
) -> tf.Tensor:
    """Replaces rows of `array`. Duplicate indices must bring equal rows: no device has to agree
    with another on which one wins."""
    return op(array, indices[:, None], rows)


def scatter_runs(array: tf.Tensor, starts: tf.Tensor, runs: tf.Tensor) -> tf.Tensor:
    """Writes each of `[n, width]` runs into a vector, with one index for the whole run."""
    element = tf.TensorSpec([], array.dtype)
    replace = tf.function(lambda old, new: new, autograph=False).get_concrete_function(
        element, element
    )
    axes = xla_data_pb2.ScatterDimensionNumbers(
        update_window_dims=[1], scatter_dims_to_operand_dims=[0], index_vector_dim=1
    )
    result = xla.scatter(array, starts[:, None], runs, replace, axes)
    result.set_shape(array.shape)
    return result


def scatter_largest(
    array: tf.Tensor, indices: tf.Tensor, values: tf.Tensor, lowest: float
) -> tf.Tensor:
    """Replaces elements of `array`. Of duplicate indices the largest value wins."""
    array = scatter(array, indices, tf.fill(tf.shape(values), tf.constant(lowest, array.dtype)))
    return scatter(array, indices, values, tf.tensor_scatter_nd_max)


def repeat_while(condition: Callable[[], tf.Tensor], body: Callable[[], object]) -> None:
    """Runs `body` for its effect on variables, while `condition` holds.

    This also stands in for `tf.cond`, which copies every variable that one branch leaves alone.
    """

    def step(unused: tf.Tensor) -> list[tf.Tensor]:
        body()
        return [unused]

    tf.while_loop(lambda _: condition(), step, [0])


def for_steps(
    start: int, stop: int | tf.Tensor, step: Callable[..., tf.Tensor], state: tf.Tensor
) -> tf.Tensor:
    """Runs `state = step(i, state)` for a range. A short, fixed one fuses into one kernel."""
    if isinstance(stop, int) and stop - start <= _UNROLLED_STEPS:
        return functools.reduce(lambda state, i: step(i, state), range(start, stop), state)
    return tf.while_loop(lambda i, _: i < stop, lambda i, x: (i + 1, step(i, x)), (start, state))[1]


def for_range(total: Any, stride: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    """Runs `state = step(start, state)` over `range(0, total, stride)`, also outside XLA."""
    if isinstance(total, int) and (tf.executing_eagerly() or total <= stride):
        return functools.reduce(
            lambda state, start: step(start, state), range(0, total, stride), state
        )
    # It counts in ones: XLA in TensorFlow 2.22 runs `for (i = 0; i < 1; i += 64)` zero times.
    turns = tf.convert_to_tensor((total + (stride - 1)) // stride)
    return for_steps(0, turns, lambda i, state: step(i * stride, state), state)


def under_xla() -> bool:
    """Whether the caller is being traced for XLA, which cannot raise and needs known shapes."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None
