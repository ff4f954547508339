"""Notes which numbers a trace reads from some objects' attributes, and sees when they change."""

import contextlib
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfper._python import overrides


class Attribute(NamedTuple):
    owner: Any
    name: str
    value: Any
    """The value that the trace first read."""

    def __str__(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"

    def has_changed(self) -> bool:
        now: Any = getattr(self.owner, self.name, None)
        return now is not self.value and not (_is_constant(now) and np.array_equal(now, self.value))


class Attributes:
    """The attributes that have become constants of a graph."""

    def __init__(self, owners: Sequence[Any]) -> None:
        self._owners = {id(owner): owner for owner in owners}
        self._read: dict[tuple[int, str], Attribute] = {}
        self.changed_by_tracing: list[Attribute] = []
        """Those that the traced code itself has changed, as in `self.updates += 1`."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        new: dict[tuple[int, str], Attribute] = {}
        wrap = functools.partial(self._noting, new)
        with contextlib.ExitStack() as stack:
            for kind in {type(owner) for owner in self._owners.values()}:
                stack.enter_context(overrides.overriding(kind, "__getattribute__", wrap))
            yield
        for key, attribute in new.items():
            if attribute.has_changed():
                self.changed_by_tracing.append(attribute)
            else:
                self._read.setdefault(key, attribute)

    def undo_tracing(self) -> None:
        """Gives the attributes that tracing has changed their earlier values."""
        for owner, name, value in reversed(self.changed_by_tracing):
            if name in vars(owner):
                vars(owner)[name] = value

    def check(self) -> None:
        """Raises if one has changed since it was traced."""
        for attribute in list(self._read.values()):
            if attribute.has_changed():
                raise RuntimeError(
                    f"{attribute} has changed since it was traced, and the graph still has "
                    f"{attribute.value}. Keep it in a tf.Variable and assign that, or call "
                    "make_train_step and make_act again after a change."
                )

    def _noting(self, notes: dict[Any, Attribute], get: overrides.Function) -> overrides.Function:
        def note(owner: Any, name: str) -> Any:
            value = get(owner, name)
            is_tensorflows = name.startswith("_self_")
            if id(owner) in self._owners and _is_constant(value) and not is_tensorflows:
                notes.setdefault((id(owner), name), Attribute(owner, name, value))
            return value

        return note


def _is_constant(value: Any) -> bool:
    is_eager = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
    return is_eager or isinstance(value, numbers.Number | np.ndarray | np.generic)
