"""The kinds of stream: how each tells of its episodes in the fields of its frames."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfper._episodes import resets
from tfper._inputs import Options

FIRST_STEP, MID_STEP, LAST_STEP = range(3)  # TF-Agents' `StepType` values.

Values = Sequence[tf.Tensor] | Mapping[int, tf.Tensor]
"""The fields of a batch of frames, by their index in the flattened spec."""


class Ends(NamedTuple):
    is_end: tf.Tensor
    """Whether a frame's step ends its episode."""
    is_terminal: tf.Tensor
    """Whether that end is a true terminal, and no time limit."""


class NextStep:
    """Gymnasium's `terminated` and `truncated`, where a step after an end only resets.

    Each method takes the fields of a batch of frames, and answers with a bool for each.
    """

    has_boundaries = True
    """Whether an end is followed by a boundary frame, which holds only the last observation."""
    marks_starts = False
    """Whether a frame's own fields say that it begins an episode."""

    def __init__(self, options: Options) -> None:
        self.fields = [options.fields.paths.index((name,)) for name in options.episode_fields]

    def ends(self, values: Values) -> Ends:
        terminated, truncated = (_per_frame(values[i]) for i in self.fields)
        return Ends(is_end=terminated | truncated, is_terminal=terminated)

    def boundaries(self, values: Values, after_end: tf.Tensor, is_end: tf.Tensor) -> tf.Tensor:
        """Whether a frame is a boundary frame."""
        return resets.is_reset_step(after_end, is_end)

    def firsts(self, values: Values, after_episode: tf.Tensor) -> tf.Tensor:
        """Whether a frame is known to hold the first observation of an episode."""
        return after_episode


class SameStep(NextStep):
    """The same fields, where the frame after an end starts the next episode."""

    has_boundaries = False

    def boundaries(self, values: Values, after_end: tf.Tensor, is_end: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(after_end)


class Trajectories(NextStep):
    """TF-Agents' `step_type`, `next_step_type` and `discount`."""

    marks_starts = True

    def ends(self, values: Values) -> Ends:
        _, next_step_type, discount = (values[i] for i in self.fields)
        is_end = _per_frame(tf.equal(next_step_type, LAST_STEP))
        bootstraps = _per_frame(tf.not_equal(discount, tf.zeros_like(discount)))
        return Ends(is_end, is_terminal=is_end & ~bootstraps)

    def boundaries(self, values: Values, after_end: tf.Tensor, is_end: tf.Tensor) -> tf.Tensor:
        return _per_frame(tf.equal(values[self.fields[0]], LAST_STEP)) & ~is_end

    def firsts(self, values: Values, after_episode: tf.Tensor) -> tf.Tensor:
        return _per_frame(tf.equal(values[self.fields[0]], FIRST_STEP))


STREAMS = {None: Trajectories, "next_step": NextStep, "same_step": SameStep}
"""By the value of `autoreset`."""


def _per_frame(values: tf.Tensor) -> tf.Tensor:
    """Whether any element of each frame's value is true."""
    return tf.reduce_any(values, list(range(1, values.shape.rank)))
