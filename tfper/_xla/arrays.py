"""Large variables, whose reads and writes stay in the order that lets XLA write in place.

XLA writes an array in place only if that write depends on every read of the old value. Otherwise
it copies the array. The ordering token makes that dependence. It is a variable that is always zero,
which the compiler cannot know. Each read is folded into it, and each access adds it to its indices.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfper._xla import ops, scatters, tuning
from tfper._xla.variables import Lifetime, StateVariable, Variables


@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows of an array, as int32 indices that are all in range."""

    indices: tf.Tensor
    used: tf.Tensor | None = None
    """Which of them a write is to change, or None for all."""
    start: tf.Tensor | None = None
    """The first row, if they are consecutive and all used. Such a run is cheaper to write."""

    @classmethod
    def run(cls, start: tf.Tensor, length: int) -> "Rows":
        return cls(start + tf.range(length), start=start)

    def count(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the int32 sum of bools or integers over the used rows."""
        values = tf.cast(values, tf.int32)
        return tf.reduce_sum(values if self.used is None else tf.where(self.used, values, 0))


class ReadableArray:
    """A variable that is too large to copy, as it is handed to a part that only reads it."""

    def __init__(
        self,
        variables: Variables,
        name: str,
        dtype: tf.DType,
        shape: Sequence[int],
        initial: float = 0,
        lifetime: Lifetime = Lifetime.KEPT,
        rows: int = 0,
        is_sorted: bool = False,
    ) -> None:
        """Declares a `StateVariable` with these fields."""
        self._token = variables.ordering_token
        declared = StateVariable(name, dtype, shape, initial, lifetime, rows, is_sorted)
        self._variable = variables.register(declared)
        self.name = self._variable.name
        self.dtype = dtype

    def read(self, indices: tf.Tensor, then: ops.Function = lambda rows: rows) -> tf.Tensor:
        """Returns `then(rows)`, gathered and computed in one kernel."""
        return self.inspect(lambda array, at: then(tf.gather(array, at)), indices)

    def inspect(self, function: Callable[..., tf.Tensor], *indices: tf.Tensor) -> tf.Tensor:
        """Returns `function(array, *indices)`, computed once and before any later write."""
        if tuning.CURRENT.get().on_cpu:  # An accelerator joins independent reads in one launch.
            indices = tuple(map(self._after_reads, indices))
        array = self._variable.read()
        zero = self._token.read() if indices else None  # Only a descent has no indices.
        result = ops.gathered(lambda: function(array, *indices), zero)
        self._record_read(result)
        return result

    def _record_read(self, result: tf.Tensor) -> None:
        """Makes the ordering token depend on `result`. Its value stays zero."""
        first = tf.cast(result[(slice(1),) * result.shape.rank], tf.bool)
        self._token.assign(self._token.read() & tf.cast(tf.reduce_any(first), tf.uint32))

    def _after_reads(self, indices: tf.Tensor) -> tf.Tensor:
        """Returns the same indices, which now depend on every read so far."""
        return indices + tf.cast(self._token.read(), tf.int32)


class Array(ReadableArray):
    """A variable that is too large to copy, and is written in place."""

    def write(self, rows: Rows, values: tf.Tensor) -> None:
        """Replaces the used rows. Duplicates must bring equal values."""
        if rows.start is not None:
            self.modify(lambda old, at: ops.materialize(ops.write_run(old, at, values)), rows.start)
        else:
            self.modify(lambda old, at: scatters.scatter(old, at, values, rows.used), rows.indices)

    def write_two(self, first: Rows, values: tf.Tensor, second: Rows, later: tf.Tensor) -> None:
        """Writes twice. Two runs must be the same or apart, and an accelerator joins them."""
        if tuning.CURRENT.get().on_cpu or first.start is None or second.start is None:
            self.write(first, values)
            self.write(second, later)
        else:
            values = tf.where(tf.equal(first.start, second.start), later, values)
            rows = Rows(tf.concat([first.indices, second.indices], 0))
            self.write(rows, tf.concat([values, later], 0))

    def write_runs(self, rows: Rows, values: tf.Tensor) -> None:
        """Like `write`, for `[n, width]` values: runs of a vector, or the starts of longer rows."""
        is_flat = len(self._variable.shape) == 1
        width = int(values.shape[1]) if is_flat else 1
        if rows.start is not None:
            values = tf.reshape(values, [-1]) if is_flat else values
            self.write(Rows(rows.indices, start=rows.start * width), values)
        else:
            write = functools.partial(scatters.scatter_runs, runs=values, used=rows.used)
            self.modify(write, rows.indices * width)

    def write_largest(self, rows: Rows, values: tf.Tensor, lowest: float) -> None:
        """Replaces the used elements, by values from `lowest` up. The largest duplicate wins."""

        def write(array: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
            floor = tf.fill(tf.shape(values), tf.constant(lowest, self.dtype))
            array = scatters.scatter(array, at, floor, rows.used)
            return scatters.scatter(array, at, values, rows.used, tf.maximum)

        self.modify(write, rows.indices)

    def modify(self, function: Callable[..., tf.Tensor], indices: tf.Tensor) -> None:
        """Assigns `function(array, indices)`. Its first write must be placed by `indices`."""
        self._variable.assign(function(self._variable.read(), self._after_reads(indices)))

    def replace(self, value: tf.Tensor) -> None:
        """Assigns the whole array."""
        self._variable.assign(value)
