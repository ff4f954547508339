"""Has XLA's CPU backend compile a stretch of a program as one native function.

It otherwise launches a kernel for every few ops, and for a small batch the launches cost more than
the work. It merges small loops by itself, but judges them by the size of the arrays they read.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfper._types import Size
from tfper._xla import internals, tuning

_Result = TypeVar("_Result")

MAX_ROWS = 1024
"""Beyond this, separate kernels are as fast, since threads can share them."""


def merged(rows: Size | None, function: Callable[[], _Result]) -> _Result:
    """Returns `function()`. It is compiled as one kernel if `rows` is a small Python integer."""
    return one(function) if isinstance(rows, int) and 0 < rows <= MAX_ROWS else function()


def elementwise(function: Callable[[], None]) -> None:
    """Runs elementwise updates of small variables as one kernel."""
    # Without a program around the branch, Grappler would move the ops before it into the kernel.
    tf.function(lambda: one(function, needs_constants=False), jit_compile=True, autograph=False)()


def one(function: Callable[[], _Result], needs_constants: bool = True) -> _Result:
    """Returns `function()`, on a CPU as one kernel.

    The function should not gather frames, which such a kernel copies word by word. It must not
    reduce 4096 floats or more, which XLA hands to a library that such a kernel cannot call. Where
    it reads a large variable and then writes it, XLA may make a copy, so such a use needs a case
    in `test_in_place.py`.

    A choice among one branch is the only way to have TensorFlow emit a call that carries
    attributes and may use variables. An XLA that does not know them inlines the call.
    """
    current = tuning.CURRENT.get()
    if not current.on_cpu:
        return function()
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    with tuning.using(dataclasses.replace(current, merged=True)):
        result = tf.switch_case(tf.constant(0, tf.int32), [function])
    (call,) = [op for op in graph.get_operations()[earlier:] if op.type.endswith("Case")]
    internals.compile_as_one_kernel(call, needs_constants)
    return result
