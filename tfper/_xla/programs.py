"""Runs each operation as one XLA program, whoever calls it.

Outside XLA a scatter copies the variable it writes. One program per operation also makes the
operation atomic, since TensorFlow holds the locks of all its variables while it runs.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import tensorflow as tf

from tfper._types import Nest
from tfper._xla import internals, ops, sessions
from tfper._xla.variables import Variables

Class = TypeVar("Class", bound=type)
Arguments = dict[str, Any]
Program = Callable[..., Any]
"""A function of an `Owner` and named arguments.

Those are tensors and hashables, alone or in lists, dicts and named tuples.
"""


def without_autograph(kind: Class) -> Class:
    """Keeps AutoGraph from rewriting a class's public methods when a user's function calls them."""
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name in vars(kind) and not name.startswith("_"):
            setattr(kind, name, tf.autograph.experimental.do_not_convert(method))
    return kind


class Owner(Protocol):
    """Declares variables, and has the programs that work on them as its methods."""

    variables: Variables
    kind: Hashable
    """Owners of one kind differ only in their variables' values, and so share their traces."""
    float64_arguments: list[str]
    """Names what was given as float64 or complex128, for an error message."""


class Programs:
    """Traces an owner's programs once for each set of shapes and Python values, and calls them."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._traces = shared_traces(owner.kind)

    def call(
        self, program: Program, handles: list[tf.Tensor], arguments: Arguments, device: str = ""
    ) -> Nest:
        """Returns `program(owner, **arguments)`, run on the variables that `handles` name."""
        tensors: list[tf.Tensor] = []
        eager = tf.executing_eagerly()
        signature = program, not eager and sessions.in_use(), _describe(arguments, tensors)
        trace = self._traces.get(signature)
        if trace is None:
            trace = self._traces[signature] = self._trace(program, arguments, tensors)
        return trace(tensors + handles, eager, device)

    def _trace(
        self, program: Program, arguments: Arguments, tensors: list[tf.Tensor]
    ) -> internals.DirectCall:
        for_session = sessions.in_use()
        owner = self._owner
        outline = _refill(arguments, lambda: tf.TensorSpec(None))
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]

        def body(inputs: list[tf.Tensor], handles: list[tf.Tensor]) -> Nest:
            # A tape must find no way back from the results, to the inputs or to the variables.
            remaining = map(tf.stop_gradient, inputs)
            with owner.variables.bound_to(handles):
                result = program(owner, **_refill(outline, lambda: next(remaining)))
            if result is None:
                return tf.constant(True) if for_session else None
            return ops.map_leaves(lambda x: tf.stop_gradient(x) if tf.is_tensor(x) else x, result)

        body.__name__ = f"tfper_{program.__name__}"
        function = tf.function(body, jit_compile=True, autograph=False)
        with tf.init_scope(), tf.device(None), internals.without_op_callbacks():
            handles = [tf.TensorSpec([], tf.resource) for _ in owner.variables.allocated]
            return internals.DirectCall(function.get_concrete_function(specs, handles))


@functools.lru_cache(maxsize=64)
def shared_traces(kind: Hashable) -> dict[Any, internals.DirectCall]:
    """Returns the traces of all owners of one kind, by program and signature."""
    return {}


def _describe(value: Nest, tensors: list[tf.Tensor]) -> Hashable:
    """Returns all that a trace of `value` depends on, and collects its tensors."""
    if value is None:
        return None
    if isinstance(value, tf.Tensor):
        tensors.append(value)
        return value.dtype, internals.shape_tuple(value)
    if type(value) is dict:
        return tuple([(name, _describe(item, tensors)) for name, item in value.items()])
    if type(value) is list or _is_named_tuple(value):
        return tuple([_describe(item, tensors) for item in value])
    return value


def _refill(value: Nest, take: Callable[[], tf.Tensor | tf.TensorSpec]) -> Nest:
    """Returns `value` with `take()` in the place of each tensor or spec, in `_describe`'s order."""
    if type(value) is list:
        return [_refill(item, take) for item in value]
    if type(value) is dict:
        return {name: _refill(item, take) for name, item in value.items()}
    if _is_named_tuple(value):
        return value._make(_refill(item, take) for item in value)
    return take() if isinstance(value, tf.Tensor | tf.TensorSpec) else value


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and type(value) is not tuple
