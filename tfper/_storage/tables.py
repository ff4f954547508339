"""Holds frames, in tables whose shapes a TPU updates in place.

Small fields share one table of 32-bit words, so that a frame is one scatter and one gather. A
large field has a table of its own, in its own width, so that its bytes are merely copied.

The tables are saved as they are: a change to these shapes is a change of the checkpoint format.
"""

import itertools
from collections.abc import Collection, Sequence

import tensorflow as tf

from tfper._math import bits
from tfper._xla import Array, Rows, Variables, kernels, loops, ops, tuning

Values = dict[int, tf.Tensor]
"""Fields of a batch of frames, by their index in the flattened spec."""
# A TPU re-lays-out a whole table on each access, unless it is flat or its rows are whole tiles.
_TILE = 128
_MAX_PADDING = 0.05
_MANY_FIELDS = 32
MAX_FLAT = 2**31 - 1
"""The most elements that a flat vector can have, with int32 indices."""


def lay_out(
    variables: Variables, name: str, specs: Sequence[tf.TensorSpec], capacity: int
) -> list["Table"]:
    """Returns a table for each large field, and then one for all small fields."""
    large = [i for i, spec in enumerate(specs) if _gets_own_table(spec)]
    small = [i for i in range(len(specs)) if i not in large]
    groups = [([i], bits.unit(specs[i])) for i in large]
    if small:
        groups.append((small, tf.uint32))
    return [
        Table(variables, f"{name}_{n}", {i: specs[i] for i in group}, dtype, capacity)
        for n, (group, dtype) in enumerate(groups)
    ]


class Table:
    """Some of the fields, side by side in a row for each frame.

    It is one piece, unless its rows are no whole tiles and too many for one flat vector. Then the
    whole tiles make one piece, and the remaining columns as few flat ones as will hold them.
    """

    def __init__(
        self,
        variables: Variables,
        name: str,
        specs: dict[int, tf.TensorSpec],
        dtype: tf.DType,
        capacity: int,
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.specs = specs
        widths = [bits.width(spec, dtype) for spec in specs.values()]
        self._offsets = dict(zip(specs, itertools.accumulate(widths, initial=0), strict=False))
        width = max(sum(widths), 1)
        self._width = width
        cuts = [0, width]
        if not _fills_tiles(width) and capacity * width > MAX_FLAT:
            cuts = sorted({0, *range(width - width % _TILE, width, MAX_FLAT // capacity), width})
        self.pieces: list[_Piece] = []
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            own_name = f"{name}_{number}" if len(cuts) > 2 else name
            self.pieces.append(_Piece(variables, own_name, dtype, capacity, start, stop))

    def write(self, slots: Rows, values: Sequence[tf.Tensor] | Values) -> None:
        columns = [bits.encode(values[i], spec, self.dtype) for i, spec in self.specs.items()]
        rows = tf.concat(columns, 1)
        rows = tf.pad(rows, [[0, 0], [0, self._width - rows.shape[1]]])
        for piece in self.pieces:
            piece.write(slots, rows)

    def read(self, slots: tf.Tensor, valid: tf.Tensor, fields: Collection[int]) -> Values:
        """Returns those of `fields` that lie in this table. It gathers nothing if none does."""
        wanted = [i for i in self.specs if i in fields]
        if not wanted:
            return {}
        first = wanted[0]
        last = wanted[-1]
        start = 0
        if len(self.pieces) == 1:  # The columns before and after the wanted fields are left out.
            start = min(self._offsets[first], self._width - 1)
            stop = max(self._offsets[last] + bits.width(self.specs[last], self.dtype), start + 1)
            rows = self.pieces[0].read(slots, valid, part=slice(start, stop))
        else:
            rows = tf.concat([piece.read(slots, valid) for piece in self.pieces], 1)

        def decode() -> Values:
            return {i: bits.decode(rows, self._offsets[i] - start, self.specs[i]) for i in wanted}

        if len(wanted) <= _MANY_FIELDS:
            return decode()
        rows = ops.materialize(rows)
        return kernels.one(decode)  # A kernel for each field would compile slowly.

    def read_through(self, function: ops.Function, slots: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        """Returns `function(values)` of a table's only field, computed as it is gathered."""
        ((index, spec),) = self.specs.items()
        if len(self.pieces) > 1:
            return function(self.read(slots, valid, [index])[index])
        return self.pieces[0].read(slots, valid, lambda rows: function(bits.decode(rows, 0, spec)))


class _Piece:
    """Columns of a table in one variable: rows padded to whole tiles, or runs of a flat vector."""

    def __init__(
        self, variables: Variables, name: str, dtype: tf.DType, capacity: int, start: int, stop: int
    ) -> None:
        self.name = name
        self._columns = slice(start, stop)
        self._width = stop - start
        self._flat = not _fills_tiles(self._width)
        self._stride = self._width if self._flat else self._width + -self._width % _TILE
        shape = [capacity * self._stride] if self._flat else [capacity, self._stride]
        self._data = Array(variables, name, dtype, shape, rows=capacity)

    def cut_from(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns its part of a table's rows, in the variable's layout."""
        rows = tf.pad(rows[:, self._columns], [[0, 0], [0, self._stride - self._width]])
        return tf.reshape(rows, [-1]) if self._flat else rows

    def write(self, slots: Rows, rows: tf.Tensor) -> None:
        if self._flat or slots.start is not None or tuning.CURRENT.get().on_cpu:
            self._data.write_runs(slots, rows[:, self._columns])  # It leaves the padding alone.
        else:
            self._data.write(slots, self.cut_from(rows))

    def read(
        self,
        slots: tf.Tensor,
        valid: tf.Tensor,
        then: ops.Function = lambda x: x,
        part: slice = slice(None),
    ) -> tf.Tensor:
        """Returns `then(rows)` of a `part` of the columns. Rows that are not `valid` are zeros."""
        start, stop, _ = part.indices(self._width)
        if not self._flat:
            return self._data.read(slots, lambda x: then(_mask_large(x[:, start:stop], valid)))

        def gather(data: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
            return ops.read_runs(data, ops.materialize_on_cpu(starts), stop - start)

        # Runs are copied whole only if the mask is left to the kernels that split them into fields.
        return then(_mask(self._data.inspect(gather, slots * self._width + start), valid))


def _mask(rows: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """Replaces the rows that are not `valid` by zeros."""
    return tf.where(tf.reshape(valid, [-1, 1]), rows, 0)


def _mask_large(rows: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """Like `_mask`, for which TensorFlow 2.15 would make a second pass over the rows."""
    if valid.shape.rank or not tuning.CURRENT.get().on_cpu:
        return _mask(rows, valid)
    return loops.replace_if(~valid, tf.zeros_like, rows)


def _fills_tiles(width: int) -> bool:
    """Whether padding a row to whole tiles wastes little."""
    return -width % _TILE <= _MAX_PADDING * width


def _gets_own_table(spec: tf.TensorSpec) -> bool:
    """Whether a field gets a table of its own: it is large, and nearly fills whole tiles."""
    width = bits.width(spec, bits.unit(spec))
    return bits.num_bytes(spec) >= bits.LARGE_BYTES and _fills_tiles(width)
