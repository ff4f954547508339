"""The window rules that follow episodes. They read the episode flags, and never write them.

The timelines show one environment. Its first episode ends by a terminal (T), and its second by a
time limit (L). Each has a boundary frame (B). The third still runs.
"""

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._inputs import Options
from tfper._sampling.windows import Change, OnChange, WindowRule
from tfper._writing import Ring
from tfper._xla import Array, Lifetime, ReadableArray, Rows, Variables, loops

DRAWABLE = 1


class EpisodeRule(WindowRule):
    """Evaluates each window once and stores the result, since that reads the flags of many frames.

    No such rule lets a window start on a boundary frame.
    """

    _lifetime = Lifetime.DERIVED

    def __init__(self, variables: Variables, options: Options, flags: ReadableArray | None) -> None:
        super().__init__(variables, options, flags)
        assert flags
        self._flags = flags
        size = options.capacity
        self._window_bits = Array(
            variables, "window_bits", tf.uint8, [size], lifetime=self._lifetime, rows=size
        )
        """Each slot has a byte with the bit DRAWABLE and, under "padded", the bit OFF_PERIOD."""

    def drawable(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        return self._window_bits.read(slots, lambda bits: f.has(bits, DRAWABLE))

    def reevaluate(self, ring: Ring, slots: Rows) -> tf.Tensor:
        drawable = super().reevaluate(ring, slots)
        self._window_bits.write(slots, tf.cast(drawable, tf.uint8))
        return drawable

    def _commit(self, new: Change, completed: Change, on_change: OnChange) -> None:
        bits = tf.zeros_like(new.slots.indices) if new.drawable is None else new.drawable
        bits = tf.cast(bits, tf.uint8)
        later = tf.cast(completed.drawable, tf.uint8)
        self._window_bits.write_two(new.slots, bits, completed.slots, later)
        on_change(new, completed)


class InEpisode(EpisodeRule):
    """`windows="in_episode"`: a window lies wholly in one unbroken episode. With `num_steps=3`:

    frame      0  1  2T 3B | 0  1  2L 3B | 0  1  2
    drawable   x  x  .  .  | x  x  .  .  | x  .  .
    """

    _STOP_AT = 0
    """After a frame with one of these flags, the rest of the window is not checked."""

    def evaluate(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int) -> tf.Tensor:
        def check(all_flags: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
            def visit(step: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
                flags = tf.cast(tf.gather(all_flags, ring.later(slots, step)), tf.int32)
                more = seen | flags & (f.START | self._STOP_AT)
                return tf.where(f.has(seen, self._STOP_AT), seen, more)

            # The first frame must be no BOUNDARY, and no later one a START.
            seen = tf.cast(tf.gather(all_flags, slots), tf.int32) & (f.BOUNDARY | self._STOP_AT)
            seen = loops.for_steps(1, num_steps, visit, seen)
            is_whole = WindowRule.evaluate(self, ring, slots, num_steps)
            return is_whole & ~f.has(seen, f.START | f.BOUNDARY)

        return self._flags.inspect(check, slots)


class NStep(InEpisode):
    """`windows="n_step"`: like "in_episode", but anything may follow a terminal.

    Its discount of 0 keeps the rest of the window out of any return. With `num_steps=3`:

        frame      0  1  2T 3B | 0  1  2L 3B | 0  1  2
        drawable   x  x  x  .  | x  x  .  .  | x  .  .
    """

    _STOP_AT = f.TERMINAL
