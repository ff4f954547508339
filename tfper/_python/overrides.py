"""Overrides a function of someone else's object, class or dict, for one thread and one block.

Other threads go on calling the original. So blocks may overlap, as those of replicas do.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Function = Callable[..., Any]

_LOCK = threading.Lock()


@contextlib.contextmanager
def overriding(owner: Any, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Within the block, this thread calls `wrap(function)` in the place of the owner's function."""
    with _LOCK:
        found = _own_entries(owner).get(name)
        stand_in = found if isinstance(found, _StandIn) else _StandIn(owner, name)
        _put(owner, name, stand_in)
        stand_in.num_blocks += 1
    outer = stand_in.current()
    try:
        stand_in.local.function = wrap(outer)
        yield
    finally:
        stand_in.local.function = outer
        with _LOCK:
            stand_in.num_blocks -= 1
            if not stand_in.num_blocks and _own_entries(owner).get(name) is stand_in:
                _put(owner, name, stand_in.own_entry)


def original(function: Any) -> Any:
    """Returns what an attribute holds while no thread overrides it."""
    return function.original if isinstance(function, _StandIn) else function


class _StandIn:
    """Takes the place of a function while any thread overrides it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.original: Any = owner[name] if type(owner) is dict else getattr(owner, name)
        self.own_entry = _own_entries(owner).get(name)
        """It is None if the owner inherits the function."""
        self.local = threading.local()
        self.num_blocks = 0

    def current(self) -> Function:
        return getattr(self.local, "function", self.original)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.current()(*arguments, **keywords)

    def __get__(self, instance: Any, _: type) -> Function:
        return self if instance is None else functools.partial(self.current(), instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` sees the class of a callable object.

        It sees no function or `partial`, which AutoGraph would take apart and call past this.
        """
        kind = type(self.original)
        return kind if inspect.isfunction(kind.__call__) else type(self)

    def __getattr__(self, name: str) -> Any:
        """A callable object may have settings, such as the `delta` of a Huber loss."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original, name)


def _own_entries(owner: Any) -> Mapping[str, Any]:
    return owner if type(owner) is dict else vars(owner)


def _put(owner: Any, name: str, value: Function | None) -> None:
    """None removes the entry. It goes around `tf.Module.__setattr__`, which tracks its values."""
    if isinstance(owner, type) and value is None:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    else:
        entries = owner if type(owner) is dict else vars(owner)
        if value is None:
            del entries[name]
        else:
            entries[name] = value
