"""Declares the variables of a tree or shard, apart from the `tf.Variable`s that hold their values.

Programs are written against these declarations, and are handed the real variables on each call.
So a trace holds no memory, and serves every replica and every buffer of the same kind.

Each variable that a `tf.function` captures makes its calls some 10 µs slower. So all small cells
lie in one variable, the ledger, with an int64 for each element.
"""

import contextlib
import contextvars
import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfper._xla import tuning
from tfper._xla.tuning import Tuning

LEDGER = "ledger"
_MOST_IN_LEDGER = 16
"""A cell with more elements has a variable of its own, since programs copy the ledger."""


class Lifetime(enum.Enum):
    KEPT = "saved in checkpoints, and left alone by clear"
    CLEARED = "saved in checkpoints, and reset by clear"
    DERIVED = "reset by clear, and recomputed after a restore"


@dataclasses.dataclass(frozen=True)
class Cell:
    """A variable that is read and assigned whole. A large one needs an `Array` around it."""

    name: str
    dtype: tf.DType
    shape: tuple[int, ...]
    initial: float | tuple[int, ...]
    lifetime: Lifetime

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> tf.Tensor:
        return _BINDING.get().read(self)

    def assign(self, value: tf.Tensor | float) -> None:
        _BINDING.get().assign(self, tf.convert_to_tensor(value, self.dtype))

    def add(self, amount: tf.Tensor | int) -> None:
        self.assign(self.read() + tf.cast(amount, self.dtype))

    def element(self) -> tf.Tensor:
        """What broadcasts to the initial value."""
        return tf.constant(np.array(self.initial, self.dtype.as_numpy_dtype))

    def filled(self) -> tf.Tensor:
        """The initial value."""
        element = self.element()
        return element if element.shape.rank else tf.fill(self.shape, element)


class Variables:
    """The declarations of one tree or shard, by name."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.cells: dict[str, Cell] = {}
        self.in_ledger: dict[str, Cell] = {}

    def declare(
        self,
        name: str,
        dtype: tf.DType,
        shape: Sequence[int] = (),
        initial: float = 0,
        lifetime: Lifetime = Lifetime.KEPT,
        alone: bool = False,
    ) -> Cell:
        """Returns the cell of that name, which is new unless another part has declared it."""
        cell = self.cells.setdefault(name, Cell(name, dtype, tuple(shape), initial, lifetime))
        if (
            not alone
            and cell.size <= _MOST_IN_LEDGER
            and dtype in (tf.int64, tf.uint32, tf.float32)
        ):
            self.in_ledger[name] = cell
        return cell

    @property
    def saved(self) -> dict[str, Cell]:
        return {n: cell for n, cell in self.cells.items() if cell.lifetime != Lifetime.DERIVED}

    @property
    def held(self) -> dict[str, Cell]:
        """One for each `tf.Variable`."""
        initial = tuple(word for cell in self.in_ledger.values() for word in _initial_words(cell))
        own = {name: cell for name, cell in self.cells.items() if name not in self.in_ledger}
        return {**own, LEDGER: Cell(LEDGER, tf.int64, (len(initial),), initial, Lifetime.KEPT)}

    @property
    def num_bytes(self) -> int:
        return sum(cell.size * cell.dtype.size for cell in self.held.values())

    def to_held(self, saved: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns what the variables must hold, by name, for the cells to have `saved` values."""
        words = [
            _to_words(
                tf.ensure_shape(saved[name], cell.shape) if name in self.saved else cell.filled()
            )
            for name, cell in self.in_ledger.items()
        ]
        own = {name: saved[name] for name in self.saved if name not in self.in_ledger}
        return {**own, LEDGER: tf.concat(words, 0)}

    def reset(self, *lifetimes: Lifetime) -> None:
        for cell in self.cells.values():
            if cell.lifetime in lifetimes:
                cell.assign(cell.filled())

    @contextlib.contextmanager
    def bound_to(self, handles: Sequence[tf.Tensor]) -> Iterator[None]:
        """Has the cells stand for these variables, while this thread traces a program."""
        token = _BINDING.set(_Binding(self, handles))
        try:
            with tuning.using(self.tuning):
                yield
        finally:
            _BINDING.reset(token)


class _Binding:
    """Reads and writes cells in a program that is being traced.

    Each assignment writes the whole ledger, and XLA drops all but the last. Reads are served from
    the latest values, until the trace enters or leaves a loop or a branch.
    """

    def __init__(self, variables: Variables, handles: Sequence[tf.Tensor]) -> None:
        self._in_ledger, self._ledger = variables.in_ledger, variables.held[LEDGER]
        self._handles = dict(zip(variables.held, handles, strict=True))
        self._graph: tf.Graph | None = None
        self._words: dict[str, tf.Tensor] = {}
        self._values: dict[str, tf.Tensor] = {}

    def read(self, cell: Cell) -> tf.Tensor:
        if cell.name not in self._in_ledger:
            value = tf.raw_ops.ReadVariableOp(resource=self._handles[cell.name], dtype=cell.dtype)
            value.set_shape(cell.shape)
            return value
        self._catch_up()
        if cell.name not in self._values:
            self._values[cell.name] = _from_words(self._words[cell.name], cell)
        return self._values[cell.name]

    def assign(self, cell: Cell, value: tf.Tensor) -> None:
        if cell.name not in self._in_ledger:
            tf.raw_ops.AssignVariableOp(resource=self._handles[cell.name], value=value)
            return
        self._catch_up()
        value.set_shape(cell.shape)
        self._values[cell.name], self._words[cell.name] = value, _to_words(value)
        self.assign(self._ledger, tf.concat(list(self._words.values()), 0))

    def _catch_up(self) -> None:
        if (graph := tf.compat.v1.get_default_graph()) is not self._graph:
            parts = tf.split(self.read(self._ledger), [c.size for c in self._in_ledger.values()])
            self._graph, self._values = graph, {}
            self._words = dict(zip(self._in_ledger, parts, strict=True))


_BINDING: contextvars.ContextVar[_Binding] = contextvars.ContextVar("binding")


def _to_words(value: tf.Tensor) -> tf.Tensor:
    bits = tf.bitcast(value, tf.uint32) if value.dtype.is_floating else value
    return tf.reshape(tf.cast(bits, tf.int64), [-1])


def _from_words(words: tf.Tensor, cell: Cell) -> tf.Tensor:
    words = tf.reshape(words, tf.constant(cell.shape, tf.int32))
    return words if cell.dtype == tf.int64 else tf.bitcast(tf.cast(words, tf.uint32), cell.dtype)


def _initial_words(cell: Cell) -> list[int]:
    value = np.array(cell.initial, cell.dtype.as_numpy_dtype)
    return [int(value.view(np.uint32) if cell.dtype.is_floating else value)] * cell.size
