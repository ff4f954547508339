"""Declares the variables of a tree or shard, apart from the `tf.Variable`s that hold their values.

Programs are written against these declarations, and are handed the real variables on each call.
So a trace holds no memory, and serves every replica and every buffer of the same kind.
"""

import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfper._xla.tuning import CURRENT, Tuning

_HANDLES: contextvars.ContextVar[dict[str, tf.Tensor]] = contextvars.ContextVar("handles")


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
    initial: float
    lifetime: Lifetime

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=_HANDLES.get()[self.name], dtype=self.dtype)
        value.set_shape(self.shape)
        return value

    def assign(self, value: tf.Tensor | float) -> None:
        value = tf.convert_to_tensor(value, self.dtype)
        tf.raw_ops.AssignVariableOp(resource=_HANDLES.get()[self.name], value=value)

    def add(self, amount: tf.Tensor | int) -> None:
        self.assign(self.read() + tf.cast(amount, self.dtype))

    def filled(self) -> tf.Tensor:
        """The initial value."""
        return tf.fill(self.shape, self.dtype.as_numpy_dtype(self.initial))


class Variables:
    """The declarations of one tree or shard, by name."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.cells: dict[str, Cell] = {}

    def declare(
        self,
        name: str,
        dtype: tf.DType,
        shape: Sequence[int] = (),
        initial: float = 0,
        lifetime: Lifetime = Lifetime.KEPT,
    ) -> Cell:
        """Returns the cell of that name, which is new unless another part has declared it."""
        return self.cells.setdefault(name, Cell(name, dtype, tuple(shape), initial, lifetime))

    @property
    def saved(self) -> dict[str, Cell]:
        return {n: cell for n, cell in self.cells.items() if cell.lifetime != Lifetime.DERIVED}

    @property
    def num_bytes(self) -> int:
        cells = self.cells.values()
        return sum(tf.TensorShape(cell.shape).num_elements() * cell.dtype.size for cell in cells)

    def reset(self, *lifetimes: Lifetime) -> None:
        for cell in self.cells.values():
            if cell.lifetime in lifetimes:
                cell.assign(cell.filled())

    @contextlib.contextmanager
    def bound_to(self, handles: Sequence[tf.Tensor]) -> Iterator[None]:
        """Has the cells stand for these variables, while this thread traces a program."""
        token = _HANDLES.set(dict(zip(self.cells, handles, strict=True)))
        tuning = CURRENT.set(self.tuning)
        try:
            yield
        finally:
            _HANDLES.reset(token)
            CURRENT.reset(tuning)
