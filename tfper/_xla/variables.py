"""Declares the state of a tree or shard, apart from the `tf.Variable`s that hold its values.

Programs are written against these declarations, and are handed the real variables on each call.
So a trace holds no memory, and serves every replica and every buffer of the same kind.

Each variable that a `tf.function` captures makes its calls some 10 µs slower. So scalars and short
vectors are packed into one `tf.Variable`, with an int64 for each of their elements.
"""

import contextlib
import contextvars
import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfper._xla import ops, tuning
from tfper._xla.tuning import Tuning

_PACKED = "packed_scalars"
_MOST_PACKED = 16
"""A longer vector has a `tf.Variable` of its own, since programs copy the packed one."""


class Lifetime(enum.Enum):
    KEPT = "saved in checkpoints, and left alone by clear"
    CLEARED = "saved in checkpoints, and reset by clear"
    DERIVED = "reset by clear, and recomputed after a restore"


@dataclasses.dataclass(frozen=True)
class StateVariable:
    """A variable that programs read and assign whole. A large one needs an `Array` around it."""

    name: str
    dtype: tf.DType
    shape: Sequence[int] = ()
    initial: float | tuple[int, ...] = 0
    lifetime: Lifetime = Lifetime.KEPT
    rows: int = 0
    """If not 0, it has a row for each of this many slots. Only those in use are saved."""
    is_sorted: bool = False
    """Whether the rows in use come first, and not at their frames' slots."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> tf.Tensor:
        return _BINDING.get().read(self)

    def assign(self, value: tf.Tensor | float) -> None:
        _BINDING.get().assign(self, tf.convert_to_tensor(value, self.dtype))

    def add(self, amount: tf.Tensor | int) -> None:
        self.assign(self.read() + tf.cast(amount, self.dtype))

    def fill_value(self) -> tf.Tensor:
        """Returns a small tensor that broadcasts to the initial value."""
        return tf.constant(np.array(self.initial, self.dtype.as_numpy_dtype))

    def initial_value(self) -> tf.Tensor:
        value = self.fill_value()
        return value if value.shape.rank else tf.fill(tuple(self.shape), value)


class Variables:
    """The state variables of one tree or shard, by name."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.declared: dict[str, StateVariable] = {}
        self.packed: dict[str, StateVariable] = {}
        self._prefix = ""
        self.ordering_token = self.declare("ordering_token", tf.uint32, lifetime=Lifetime.DERIVED)
        """Orders the reads and writes of all arrays. See `arrays.py`."""

    def declare(
        self,
        name: str,
        dtype: tf.DType,
        shape: Sequence[int] = (),
        initial: float = 0,
        lifetime: Lifetime = Lifetime.KEPT,
    ) -> StateVariable:
        """Returns a new `StateVariable` with these fields. It is packed if it is small."""
        variable = self.register(StateVariable(name, dtype, shape, initial, lifetime))
        if variable.size <= _MOST_PACKED and dtype in (tf.int64, tf.uint32, tf.float32):
            self.packed[variable.name] = variable
        return variable

    def register(self, variable: StateVariable) -> StateVariable:
        """Adds a variable that is not packed. The result has the name that checkpoints know."""
        name = self._prefix + variable.name
        if name in self.declared:
            raise ValueError(f"Two parts declare a variable named {name!r}. Rename one.")
        self.declared[name] = dataclasses.replace(variable, name=name)
        return self.declared[name]

    @contextlib.contextmanager
    def scope(self, prefix: str) -> Iterator[None]:
        """Puts `prefix` before the names that are declared in the block."""
        self._prefix = prefix
        yield
        self._prefix = ""

    @property
    def saved(self) -> dict[str, StateVariable]:
        lifetimes = Lifetime.KEPT, Lifetime.CLEARED
        return {n: v for n, v in self.declared.items() if v.lifetime in lifetimes}

    @property
    def allocated(self) -> dict[str, StateVariable]:
        """Describes each `tf.Variable`: those that are not packed, and then the packed scalars."""
        int64s = tuple(int64 for v in self.packed.values() for int64 in _initial_int64s(v))
        own = {n: v for n, v in self.declared.items() if n not in self.packed}
        return own | {_PACKED: StateVariable(_PACKED, tf.int64, (len(int64s),), int64s)}

    @property
    def num_bytes(self) -> int:
        return sum(v.size * v.dtype.size for v in self.allocated.values())

    def locate(self, name: str) -> tuple[str, slice]:
        """Returns the `tf.Variable` that holds a state variable, and which of its elements do."""
        if name not in self.packed:
            return name, slice(None)
        earlier = itertools.takewhile(lambda x: x.name != name, self.packed.values())
        start = sum(variable.size for variable in earlier)
        return _PACKED, slice(start, start + self.packed[name].size)

    def reset(self, *lifetimes: Lifetime) -> None:
        """Gives the variables of these lifetimes their initial values."""
        for variable in self.declared.values():
            if variable.lifetime in lifetimes:
                variable.assign(variable.initial_value())

    @contextlib.contextmanager
    def bound_to(self, handles: Sequence[tf.Tensor]) -> Iterator[None]:
        """Routes reads and writes to these `tf.Variable`s, while this thread traces a program."""
        token = _BINDING.set(_Binding(self, handles))
        try:
            with tuning.using(self.tuning):
                yield
        finally:
            _BINDING.reset(token)


class _Binding:
    """Reads and writes state variables in a program that is being traced.

    An assignment to a packed one writes all packed scalars, and XLA drops all but the last such
    write. Reads get the latest values, which are fetched anew in and after each loop or branch.
    """

    def __init__(self, variables: Variables, handles: Sequence[tf.Tensor]) -> None:
        self._packed = variables.packed
        self._vector = variables.allocated[_PACKED]
        self._handles = dict(zip(variables.allocated, handles, strict=True))
        self._graph: tf.Graph | None = None
        self._int64s: dict[str, tf.Tensor] = {}
        self._values: dict[str, tf.Tensor] = {}

    def read(self, variable: StateVariable) -> tf.Tensor:
        name = variable.name
        if name not in self._packed:
            value = tf.raw_ops.ReadVariableOp(resource=self._handles[name], dtype=variable.dtype)
            return ops.with_shape(value, variable.shape)
        self._fetch_if_graph_changed()
        if name not in self._values:
            self._values[name] = _from_int64s(self._int64s[name], variable)
        return self._values[name]

    def assign(self, variable: StateVariable, value: tf.Tensor) -> None:
        if variable.name not in self._packed:
            tf.raw_ops.AssignVariableOp(resource=self._handles[variable.name], value=value)
            return
        self._fetch_if_graph_changed()
        value.set_shape(variable.shape)
        self._values[variable.name] = value
        self._int64s[variable.name] = _to_int64s(value)
        self.assign(self._vector, tf.concat(list(self._int64s.values()), 0))

    def _fetch_if_graph_changed(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        if graph is not self._graph:
            parts = tf.split(self.read(self._vector), [v.size for v in self._packed.values()])
            self._graph = graph
            self._values = {}
            self._int64s = dict(zip(self._packed, parts, strict=True))


_BINDING: contextvars.ContextVar[_Binding] = contextvars.ContextVar("binding")


def _to_int64s(value: tf.Tensor) -> tf.Tensor:
    bits = tf.bitcast(value, tf.uint32) if value.dtype.is_floating else value
    return tf.reshape(tf.cast(bits, tf.int64), [-1])


def _from_int64s(int64s: tf.Tensor, variable: StateVariable) -> tf.Tensor:
    int64s = tf.reshape(int64s, tf.constant(variable.shape, tf.int32))
    dtype = variable.dtype
    return int64s if dtype == tf.int64 else tf.bitcast(tf.cast(int64s, tf.uint32), dtype)


def _initial_int64s(variable: StateVariable) -> list[int]:
    value = np.array(variable.initial, variable.dtype.as_numpy_dtype)
    return [int(value.view(np.uint32) if variable.dtype.is_floating else value)] * variable.size
