"""Loops in the forms that XLA compiles well."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfper._types import Nest, Size, TensorLike
from tfper._xla import ops, tuning

_UNROLLED_STEPS = 8


def repeat_while(condition: Callable[[], tf.Tensor], body: Callable[[], object]) -> None:
    """Runs `body` for its effect on variables, while `condition` holds.

    This also stands in for `tf.cond`, which copies every variable that one branch leaves alone.
    """

    def step(unused: tf.Tensor) -> list[tf.Tensor]:
        body()
        return [unused]

    tf.while_loop(lambda _: condition(), step, [0])


def replace_if(condition: tf.Tensor, function: ops.Function, value: Nest) -> Nest:
    """Returns `function(value)` if `condition` holds, and otherwise `value`, without a copy."""
    start = condition, value
    return tf.while_loop(lambda due, _: due, lambda _, x: (False, function(x)), start)[1]


def for_steps(start: int, stop: Size, step: Callable[[Size, Nest], Nest], state: Nest) -> Nest:
    """Runs `state = step(i, state)` for a range. A short, fixed one fuses into one kernel."""
    if isinstance(stop, int) and stop - start <= _UNROLLED_STEPS:
        return functools.reduce(lambda state, i: step(i, state), range(start, stop), state)
    return tf.while_loop(lambda i, _: i < stop, lambda i, x: (i + 1, step(i, x)), (start, state))[1]


def for_range(total: Size, stride: int, step: Callable[[Size, Nest], Nest], state: Nest) -> Nest:
    """Runs `state = step(start, state)` over `range(0, total, stride)`, also outside XLA."""
    if isinstance(total, int) and (tf.executing_eagerly() or total <= stride):
        return functools.reduce(lambda x, start: step(start, x), range(0, total, stride), state)
    # It counts in ones: TensorFlow 2.22 runs `for (i = 0; i < 1; i += 64)` zero times.
    turns = tf.convert_to_tensor((total + (stride - 1)) // stride)
    return for_steps(0, turns, lambda i, state: step(i * stride, state), state)


def skip_unless(condition: tf.Tensor, function: Callable[[], Nest], otherwise: Nest = ()) -> Nest:
    """Returns `function()`. On a CPU, it saves that work unless `condition` holds.

    Where `condition` is false, `function` must have no effect, and `otherwise` must do as its
    result. An accelerator always runs it, since the host would have to wait for the condition.
    """
    if not tuning.CURRENT.get().on_cpu:
        return function()
    return replace_if(condition, lambda _: function(), otherwise)


def when(condition: TensorLike, body: Callable[[], object]) -> None:
    """Calls `body` if `condition` holds. Under XLA, `tf.cond` may instead copy a whole buffer."""

    def run(nothing: tuple[()]) -> tuple[()]:
        body()
        return nothing

    replace_if(tf.reshape(condition, []), run, ())
