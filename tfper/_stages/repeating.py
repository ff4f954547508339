"""Repeats a function in a graph or under XLA, and keeps its last result."""

from collections.abc import Callable

import tensorflow as tf

from tfper._stages import stage
from tfper._types import Nest, Size


def repeat(
    function: Callable[[], Nest],
    result_specs: Nest,
    times: int,
    only_while: Callable[[], tf.Tensor] | None = None,
    stops: Callable[[Nest], tf.Tensor] | None = None,
) -> Nest:
    """Returns the last result, or zeros if `function` never runs.

    `only_while` is asked before each turn, and `stops` gets each result. Without those the host
    need not wait for a GPU, since it can count the turns ahead.
    """
    if times == 1 and only_while is None:
        return function()

    def is_due(turn: Size) -> tf.Tensor:
        return tf.less(turn, times) & (only_while() if only_while else True)

    def run(
        turn: tf.Tensor, _: tf.Tensor, last: list[tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        result = function()
        due = is_due(turn + 1) if times > 1 else tf.constant(False)
        if stops:
            due &= ~stops(result)
        return turn + 1, due, stage.leaves_of(result)

    def goes_on(turn: tf.Tensor, due: tf.Tensor, _: list[tf.Tensor]) -> tf.Tensor:
        return due if only_while or stops else turn < times

    start = 0, is_due(0), stage.leaves_of(stage.zeros(result_specs))
    *_, last = tf.while_loop(goes_on, run, start, parallel_iterations=1)
    return stage.refilled(result_specs, last)
