"""Episode rules: which windows may be drawn, judged from a 16-bit mark on each frame.

A rule calls some frames cuts, and forbids them in one span of a window. A frame's mark says
whether it is a boundary frame (bit 0), and how many frames up to it hold no cut (the other bits).
So two marks decide on a window of any length.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

MAX_STEPS = 2**15 - 1
"""The longest run of frames that a mark can count."""

FIRST, LAST = 0, 2  # TF-Agents' `StepType` values.


class Step(NamedTuple):
    """What one frame per environment says about its episode, as boolean vectors."""

    first: tf.Tensor
    boundary: tf.Tensor
    time_limit: tf.Tensor

    @classmethod
    def of(cls, step_type: tf.Tensor, next_step_type: tf.Tensor, discount: tf.Tensor) -> "Step":
        def per_frame(flags: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(flags, list(range(1, flags.shape.rank)))

        return cls(
            first=per_frame(tf.equal(step_type, FIRST)),
            boundary=per_frame(tf.equal(step_type, LAST)),
            time_limit=per_frame(tf.equal(next_step_type, LAST))
            & per_frame(tf.not_equal(discount, 0)),
        )


@dataclasses.dataclass(frozen=True)
class EpisodeRule:
    """Forbids cuts in a window, except in its first `head` and last `tail` frames."""

    is_cut: Callable[[Step, tf.Tensor], tf.Tensor]
    head: int
    tail: int

    def mark(self, step: Step, previous: tf.Tensor) -> tf.Tensor:
        """Returns the marks of new frames, given those of the frames before them."""
        uncut = tf.minimum(_uncut(previous) + 1, MAX_STEPS)
        uncut = tf.where(self.is_cut(step, _is_boundary(previous)), 0, uncut)
        return tf.cast(uncut * 2 + tf.cast(step.boundary, tf.int32), tf.uint16)

    def deciding_step(self, num_steps: tf.Tensor) -> tf.Tensor:
        """The position in a window at which the span without cuts ends."""
        return tf.maximum(num_steps - 1 - self.tail, 0)

    def allows(self, first: tf.Tensor, deciding: tf.Tensor, num_steps: tf.Tensor) -> tf.Tensor:
        return ~_is_boundary(first) & (_uncut(deciding) >= num_steps - self.head - self.tail)


RULES = {
    # A time-limit end may be followed by its boundary frame, which holds the last observation.
    "n_step": EpisodeRule(lambda step, _: step.time_limit, head=0, tail=2),
    "in_episode": EpisodeRule(
        lambda step, after_boundary: step.first | after_boundary, head=1, tail=0
    ),
}


def _is_boundary(marks: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.cast(marks, tf.int32) & 1, 1)


def _uncut(marks: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.right_shift(tf.cast(marks, tf.int32), 1)
