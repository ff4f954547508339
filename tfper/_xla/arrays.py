"""Large variables, whose reads and writes stay in the order that lets XLA write in place.

XLA writes an array in place only if that write depends on every read of the old value. Otherwise
it copies the array. The dependence runs through the fence, a variable that is always zero, which
the compiler cannot know: each read is folded into it, and each access adds it to its indices.
"""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfper._xla import ops, scatters
from tfper._xla.variables import Lifetime, Variables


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

    def count(self, flags: tf.Tensor) -> tf.Tensor:
        """The number of used rows whose flag is set, as int32."""
        return tf.reduce_sum(tf.cast(flags if self.used is None else flags & self.used, tf.int32))


class Array:
    """A variable that is too large to copy."""

    def __init__(
        self,
        variables: Variables,
        name: str,
        dtype: tf.DType,
        shape: Sequence[int],
        initial: float = 0,
        lifetime: Lifetime = Lifetime.KEPT,
    ) -> None:
        self._fence = variables.declare("fence", tf.uint32, lifetime=Lifetime.DERIVED)
        self._cell = variables.declare(name, dtype, shape, initial, lifetime, alone=True)
        self.name, self.dtype = name, dtype

    def read(
        self, indices: tf.Tensor, then: Callable[[tf.Tensor], tf.Tensor] = lambda rows: rows
    ) -> tf.Tensor:
        """Returns `then(rows)`, gathered and computed in one kernel."""
        return self.inspect(lambda array, at: then(tf.gather(array, at)), indices)

    def inspect(self, function: Callable[..., tf.Tensor], *indices: tf.Tensor) -> tf.Tensor:
        """Returns `function(array, *indices)`, computed once and before any later write."""
        result = ops.materialize_gathered(function(self._cell.read(), *map(self._wait, indices)))
        self._hold_back_writes(result)
        return result

    def write(self, rows: Rows, values: tf.Tensor) -> None:
        """Replaces the used rows. Duplicates must bring equal values."""
        if rows.start is not None:
            self.modify(lambda old, at: ops.materialize(ops.write_run(old, at, values)), rows.start)
        else:
            self.modify(lambda old, at: scatters.scatter(old, at, values, rows.used), rows.indices)

    def write_runs(self, rows: Rows, values: tf.Tensor) -> None:
        """Like `write`, for a vector that holds the `[n, width]` values of its rows end to end."""
        width = int(values.shape[1])
        if rows.start is not None:
            self.write(Rows(rows.indices, start=rows.start * width), tf.reshape(values, [-1]))
        else:
            self.modify(
                lambda old, at: scatters.scatter_runs(old, at, values, rows.used),
                rows.indices * width,
            )

    def write_largest(self, rows: Rows, values: tf.Tensor, lowest: float) -> None:
        """Replaces the used elements. Of duplicates the largest value wins."""

        def write(array: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
            floor = tf.fill(tf.shape(values), tf.constant(lowest, self.dtype))
            array = scatters.scatter(array, at, floor, rows.used)
            return scatters.scatter(array, at, values, rows.used, tf.maximum)

        self.modify(write, rows.indices)

    def modify(self, function: Callable[..., tf.Tensor], indices: tf.Tensor) -> None:
        """Assigns `function(array, indices)`. Its first write must be placed by `indices`."""
        self._cell.assign(function(self._cell.read(), self._wait(indices)))

    def replace(self, value: tf.Tensor) -> None:
        self._cell.assign(value)

    def _hold_back_writes(self, result: tf.Tensor) -> None:
        first = tf.cast(result[(slice(1),) * result.shape.rank], tf.bool)
        self._fence.assign(self._fence.read() & tf.cast(tf.reduce_any(first), tf.uint32))

    def _wait(self, indices: tf.Tensor) -> tf.Tensor:
        return indices + tf.cast(self._fence.read(), tf.int32)
