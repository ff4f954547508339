"""The window rule of transitions, under which every step that can be learnt from is drawable."""

from typing import NamedTuple

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._inputs import Options
from tfper._sampling.episode_rules import EpisodeRule
from tfper._sampling.windows import Change, OnChange
from tfper._writing import Plan, Ring
from tfper._xla import ReadableArray, Variables, ops


class Spans(NamedTuple):
    """How far the transitions from some usable steps go."""

    steps: tf.Tensor
    """The number of usable steps in each, as int32."""
    is_terminal: tf.Tensor
    """Whether the last of those steps is a terminal."""
    has_next: tf.Tensor
    """Whether the frame after them is stored, and of the same episode."""


class UsableSteps(EpisodeRule):
    """`windows="transitions"`: the drawable frames are the usable steps, at any window length.

    A step is usable if it is no boundary frame (B), and either it is a terminal (T) or the next
    frame of its unbroken episode is stored. So a time limit (L) needs its boundary frame:

        frame      0  1  2T 3B | 0  1  2L 3B | 0  1L | 0  1T | 0  1
        drawable   x  x  x  .  | x  x  x  .  | x  .  | x  x  | x  .
    """

    pads = True

    def __init__(self, variables: Variables, options: Options, flags: ReadableArray | None) -> None:
        super().__init__(variables, options, flags)
        self.fixed_num_steps = 1  # The tree is the same for all lengths, so it is never rebuilt.

    def has_frames(self, ring: Ring, num_steps: int) -> tf.Tensor:
        return ring.longest > 0

    def new_frames_wait(self) -> bool:
        return True

    def evaluate(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int) -> tf.Tensor:
        def check(all_flags: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
            own, following = (tf.gather(all_flags, at) for at in (slots, ring.later(slots, 1)))
            has_next = ring.has_followers(slots, 1) & ~f.has(following, f.START)
            return ring.holds(slots) & ~f.has(own, f.BOUNDARY) & (f.has(own, f.TERMINAL) | has_next)

        return self._flags.inspect(check, slots)

    def add(self, plan: Plan, flags: tf.Tensor | None, on_change: OnChange) -> None:
        """A new terminal is usable at once. Each new frame may also make the one before usable."""
        overwritten = self.drawable(plan.before, plan.slots.indices)
        terminals = f.has(flags, f.TERMINAL)
        previous = plan.earlier_slots(1)
        counted = self._flags.read(previous.indices, lambda flags: f.has(flags, f.TERMINAL))
        usable = self.evaluate(plan.after, previous.indices, 1)
        gained = f.bit(terminals, 1) + f.bit(usable & ~counted, 1) - f.bit(overwritten, 1)
        self.num_drawable.add(plan.slots.count(gained))
        self._commit(Change(plan.slots, terminals), Change(previous, usable), on_change)

    def ruled_out(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        return ~ring.holds(slots) | (ring.has_followers(slots, 1) & ~self.drawable(ring, slots))

    def spans(self, ring: Ring, slots: tf.Tensor, n_step: tf.Tensor | int, most: int) -> Spans:
        """Follows a vector of usable steps for up to `n_step` steps, which is at most `most`."""
        times = tf.range(most + 1)[:, None]
        later = ring.later(slots, tf.minimum(times, ring.length))
        flags = tf.cast(self._flags.read(later), tf.int32)
        followers = ops.materialize_on_cpu(ring.neighbors(slots).after)
        follows = (times <= followers) & ~f.has(flags, f.START)
        is_terminal = f.has(flags[:-1], f.TERMINAL)
        has_next = follows[1:]
        is_usable = follows[:-1] & ~f.has(flags[:-1], f.BOUNDARY) & (is_terminal | has_next)
        goes_on = tf.pad(is_usable[1:], [[0, 1], [0, 0]]) & (times[1:] < n_step)
        # Each step gives the span that would end with it, in one number. The shortest wins.
        spans = times[1:] * 4 + f.bit(is_terminal, 2) + f.bit(has_next, 1)
        spans = tf.where(goes_on, 4 * most + 3, spans)
        span = ops.materialize_on_cpu(ops.fold_rows(tf.minimum, spans))
        return Spans(tf.bitwise.right_shift(span, 2), f.has(span, 2), f.has(span, 1))
