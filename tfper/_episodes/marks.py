"""A byte for each frame that says where it stands in its episode, whatever the kind of stream."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfper._episodes.streams import STREAMS
from tfper._inputs.options import Options
from tfper._writing.plans import Plan
from tfper._xla import ops
from tfper._xla.arrays import Array
from tfper._xla.variables import Variables

START = 1
"""The frame does not follow from the one before: an episode begins, or the stream has broken."""
BREAK = 2
"""It is a start that its fields do not tell of: `end_episodes` was called before it."""
END = 4
TERMINAL = 8
BOUNDARY = 16
OFF_PERIOD = 32
"""Only under `windows="padded"`: its place in the episode is no multiple of `period`."""
BREAK_AHEAD = 64
"""Only in `Marks.newest`: the environment's next frame comes after a break."""


def has(marks: tf.Tensor, bits: int) -> tf.Tensor:
    return tf.not_equal(tf.cast(marks, tf.int32) & bits, 0)


def bit(flags: tf.Tensor, value: int) -> tf.Tensor:
    return tf.cast(flags, tf.int32) * value


class Steps(NamedTuple):
    """Where each frame of an add stands in its episode."""

    marks: tf.Tensor
    """As int32."""
    first: tf.Tensor
    """Whether it is known to hold an episode's first observation."""
    last: tf.Tensor
    """Whether no frame of its episode can follow it."""


class Marks:
    """The mark of each stored frame, and of each environment's newest. That outlives a clear."""

    def __init__(self, variables: Variables, options: Options) -> None:
        self.stream = STREAMS[options.autoreset](options)
        self.stored = Array(variables, "marks", tf.uint8, [options.capacity])
        self.newest = variables.declare(
            "newest_marks", tf.uint32, [options.batch_size], BREAK_AHEAD
        )

    def follow(self, plan: Plan, values: Sequence[tf.Tensor], hints: tf.Tensor | None) -> Steps:
        """Marks the frames of an add, with any BREAK and BOUNDARY that `hints` already knows of."""
        newest = tf.cast(plan.load(self.newest), tf.int32)
        return self.judge(values, lambda marks: plan.previous(marks, newest), hints)

    def judge(
        self,
        values: Sequence[tf.Tensor],
        previous: Callable[[tf.Tensor], tf.Tensor],
        hints: tf.Tensor | None = None,
    ) -> Steps:
        """Marks frames. `previous` maps the marks known so far to those of the frames before."""
        end, terminal = self.stream.ends(values)
        marks = bit(end, END) + bit(terminal, TERMINAL)
        broken, after_end = has(previous(marks), BREAK_AHEAD), has(previous(marks), END)
        known = tf.zeros_like(marks) if hints is None else hints
        broken |= has(known, BREAK)
        boundary = (
            self.stream.boundaries(values, after_end & ~broken) | has(known, BOUNDARY)
        ) & ~end
        marks += bit(boundary, BOUNDARY) + bit(broken, BREAK)
        after_episode = has(previous(marks), BOUNDARY) | (after_end & ~boundary)
        # A boundary frame right after a break comes from a hint, which may be a mere precaution.
        hinted = has(previous(marks), BOUNDARY) & has(previous(marks), BREAK)
        first = self.stream.firsts(values, after_episode & ~broken & ~hinted)
        marks += bit(first | after_episode | broken, START)
        return Steps(marks, first, boundary if self.stream.has_boundaries else end)

    def write(self, plan: Plan, marks: tf.Tensor) -> None:
        marks = ops.materialize(tf.cast(marks, tf.uint32))
        self.stored.write(plan.slots, tf.cast(marks, tf.uint8))
        plan.store(self.newest, marks)

    def end_episodes(self, chosen: tf.Tensor) -> None:
        """Breaks the stream of each environment for which `chosen` holds."""
        self.newest.assign(self.newest.read() | tf.cast(bit(chosen, BREAK_AHEAD), tf.uint32))
