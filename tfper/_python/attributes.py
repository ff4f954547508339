"""Notes what a trace reads from the attributes of some objects, and sees when that changes."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import numbers
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._python import overrides

_IS_NOTING = contextvars.ContextVar("is_noting", default=True)
_RATES = "learning_rate", "_learning_rate", "_lr"


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    """Stops the noting while a schedule runs. It is followed whatever attributes it reads."""
    token = _IS_NOTING.set(False)
    try:
        yield
    finally:
        _IS_NOTING.reset(token)


def dicts_of(owner: object) -> list[dict[str, Any]]:
    """Returns where an object keeps its settings. Keras' legacy optimizers have a dict of them."""
    return [vars(owner), *[x for x in list(vars(owner).values()) if type(x) is dict]]


class Attribute:
    """An attribute, with the value that a trace has read."""

    def __init__(self, owner: object, name: str, value: object, entries: dict[str, Any]) -> None:
        """`entries` is the dict that holds it, unless it is a property or belongs to the class."""
        self.owner = owner
        self.name = name
        self.entries = entries
        self.value = overrides.original(value)
        self._contents = value.copy() if isinstance(value, np.ndarray) else self.value

    def __str__(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"

    def current(self) -> Any:
        is_own = self.name in self.entries
        value = self.entries[self.name] if is_own else getattr(self.owner, self.name, None)
        return overrides.original(value)

    def has_changed(self) -> bool:
        now = self.current()
        if now is self._contents:
            return False
        if callable(now):  # Each `Learner` wraps its agent's `train` once more.
            return inspect.unwrap(now) is not inspect.unwrap(self.value)
        return not (_is_data(now) and _is_data(self.value) and _are_equal(now, self._contents))

    def put_back(self) -> None:
        if isinstance(self.value, np.ndarray):
            self.value[...] = self._contents
        if self.name in self.entries:
            self.entries[self.name] = self.value


@dataclasses.dataclass
class _Entries:
    """The noted attributes in columns, which are quick to compare before each call."""

    dicts: list[dict[str, Any]]
    names: list[str]
    values: list[Any]

    @classmethod
    def of(cls, attributes: Sequence[Attribute]) -> "_Entries":
        dicts = [x.entries for x in attributes]
        names = [x.name for x in attributes]
        return cls(dicts, names, list(map(dict.get, dicts, names)))

    def are_unchanged(self) -> bool:
        return all(map(operator.is_, map(dict.get, self.dicts, self.names), self.values))


class Attributes:
    """The attributes on which a graph depends."""

    def __init__(self, owners: Sequence[Any], optimizers: Sequence[Any]) -> None:
        """Of `optimizers` it notes only the learning rates, since tracing changes their others."""
        self._owners = {id(owner): owner for owner in owners}
        self._optimizers = optimizers
        self._read: dict[tuple[int, str], Attribute] = {}
        self._entries = _Entries.of([])
        self.changed_by_tracing: list[Attribute] = []
        """The state that the traced code itself has changed, as in `self.updates += 1`."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        new: dict[tuple[int, str], Attribute] = {}
        wrap = functools.partial(self._noting, new)
        with contextlib.ExitStack() as stack:
            for kind in {type(owner) for owner in self._owners.values()}:
                stack.enter_context(overrides.overriding(kind, "__getattribute__", wrap))
            yield
        for key, attribute in new.items():
            if not attribute.has_changed():
                self._read.setdefault(key, attribute)
            elif _is_state(attribute.value, attribute.current()):
                self.changed_by_tracing.append(attribute)
        self._note_learning_rates()
        self._entries = _Entries.of(list(self._read.values()))

    def undo_tracing(self) -> None:
        """Gives the state that tracing has changed its earlier values."""
        for attribute in reversed(self.changed_by_tracing):
            attribute.put_back()

    def check_assignments(self) -> None:
        """Like `check`, but quick. It misses a change inside an array, and that of a property."""
        if not self._entries.are_unchanged():
            self.check()

    def check(self) -> None:
        """Raises if one has changed since it was traced."""
        attributes = list(self._read.values())
        entries = _Entries.of(attributes)
        for attribute in attributes:
            if attribute.has_changed():
                raise RuntimeError(
                    f"{attribute} has changed since it was traced, and the graph still has its old "
                    "value. Keep a number in a tf.Variable and assign that, or call "
                    "make_train_step and make_act again after a change."
                )
        self._entries = entries

    def _noting(self, notes: dict[Any, Attribute], get: overrides.Function) -> overrides.Function:
        def note(owner: object, name: str) -> Any:
            value = get(owner, name)
            is_ours = id(owner) in self._owners and not name.startswith(("__", "_self_"))
            if is_ours and _IS_NOTING.get() and not tf.executing_eagerly():
                entries = get(owner, "__dict__")
                if (name in entries or _is_data(value)) and not tf.is_symbolic_tensor(value):
                    notes.setdefault((id(owner), name), Attribute(owner, name, value, entries))
            return value

        return note

    def _note_learning_rates(self) -> None:
        for optimizer in self._optimizers:
            for entries in dicts_of(optimizer):
                for name in entries.keys() & _RATES:
                    rate = Attribute(optimizer, name, entries[name], entries)
                    # A legacy optimizer turns a number into a variable when it is first used.
                    if entries is vars(optimizer) or not _is_data(rate.value):
                        self._read.setdefault((id(entries), name), rate)


def _is_data(value: object) -> bool:
    """Whether a graph would hold it as a constant, or be traced differently for another value."""
    if isinstance(value, tf.Tensor):
        return not tf.is_symbolic_tensor(value)
    return value is None or isinstance(value, numbers.Number | str | np.ndarray | np.generic)


def _are_equal(a: Any, b: Any) -> bool:
    a = np.asarray(a)
    b = np.asarray(b)
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f"))


def _is_state(before: object, after: object) -> bool:
    """An object that is built at the first call, such as a layer, is no state."""
    return _is_data(before) and (_is_data(after) or tf.is_symbolic_tensor(after))
