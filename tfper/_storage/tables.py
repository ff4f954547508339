"""Holds frames, in tables whose shapes a TPU updates in place.

Small fields share one table of 32-bit words, so that a frame is one scatter and one gather. A
large field has a table of its own, in its own width, so that its bytes are merely copied.

The tables are saved as they are: a change to these shapes is a change of the checkpoint format.
"""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfper._math import bits
from tfper._storage.storage import Storage
from tfper._writing.ring import Ring
from tfper._writing.writers import Plan
from tfper._xla.arrays import Array, Rows
from tfper._xla.variables import Variables

# A TPU re-lays-out a whole table on each access, unless it is flat or its rows are whole tiles.
_TILE = 128
_MAX_PADDING = 0.05
_LARGE_BYTES = 512


class Tables(Storage):
    """The frames of `capacity` slots."""

    def __init__(
        self, variables: Variables, name: str, specs: Sequence[tf.TensorSpec], capacity: int
    ) -> None:
        large = [i for i, spec in enumerate(specs) if _is_large(spec)]
        small = [i for i in range(len(specs)) if i not in large]
        groups = [([i], bits.unit(specs[i])) for i in large] + [(small, tf.uint32)] * bool(small)
        self._tables = [
            _Table(variables, f"{name}_{n}", {i: specs[i] for i in group}, dtype, capacity)
            for n, (group, dtype) in enumerate(groups)
        ]
        self.names = [table.data.name for table in self._tables]

    def add(self, plan: Plan, values: Sequence[tf.Tensor]) -> None:
        self.write(plan.slots, values)

    def write(self, slots: Rows, values: Sequence[tf.Tensor]) -> None:
        for table in self._tables:
            table.write(slots, values)

    def read(self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor) -> list[tf.Tensor]:
        values = {i: v for table in self._tables for i, v in table.read(slots, valid).items()}
        return [values[i] for i in sorted(values)]


class _Table:
    """Some of the fields, side by side: one row per frame, or a run of one flat vector."""

    def __init__(
        self,
        variables: Variables,
        name: str,
        specs: dict[int, tf.TensorSpec],
        dtype: tf.DType,
        capacity: int,
    ) -> None:
        self._specs, self._capacity = specs, capacity
        widths = [bits.width(spec, dtype) for spec in specs.values()]
        self._edges = list(itertools.accumulate(widths, initial=0))
        self._width = max(self._edges[-1], 1)
        self._flat = not _fills_tiles(self._width) and capacity * self._width <= tf.int32.max
        self._stride = self._width if self._flat else self._width + -self._width % _TILE
        shape = [capacity * self._stride] if self._flat else [capacity, self._stride]
        self.data = Array(variables, name, dtype, shape)

    def write(self, slots: Rows, values: Sequence[tf.Tensor]) -> None:
        columns = [bits.encode(values[i], spec, self.data.dtype) for i, spec in self._specs.items()]
        rows = tf.pad(tf.concat(columns, 1), [[0, 0], [0, self._stride - self._edges[-1]]])
        if self._flat:
            slots = Rows(
                tf.reshape(self._elements(slots.indices), [-1]),
                None if slots.used is None else tf.repeat(slots.used, self._stride),
                None if slots.start is None else slots.start * self._stride,
            )
        self.data.write(slots, tf.reshape(rows, [-1]) if self._flat else rows)

    def read(self, slots: tf.Tensor, valid: tf.Tensor) -> dict[int, tf.Tensor]:
        def gather(data: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
            # With the slot bounded, the compiler drops its elements' bounds and loads them whole.
            slots = tf.minimum(tf.maximum(slots, 0), self._capacity - 1)
            rows = tf.gather(data, self._elements(slots) if self._flat else slots)
            return tf.where(valid, rows[:, : self._width], 0)

        rows = self.data.inspect(gather, slots)
        spans = zip(self._specs.items(), itertools.pairwise(self._edges), strict=True)
        return {i: bits.decode(rows[:, start:stop], spec) for (i, spec), (start, stop) in spans}

    def _elements(self, slots: tf.Tensor) -> tf.Tensor:
        return slots[:, None] * self._stride + tf.range(self._stride)


def _fills_tiles(width: int) -> bool:
    return -width % _TILE <= _MAX_PADDING * width


def _is_large(spec: tf.TensorSpec) -> bool:
    return bits.num_bytes(spec) >= _LARGE_BYTES and _fills_tiles(bits.width(spec, bits.unit(spec)))
