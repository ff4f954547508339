"""The window rule for recurrent agents, whose windows stop with their episode."""

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._inputs import Options
from tfper._sampling.episode_rules import DRAWABLE, EpisodeRule
from tfper._sampling.windows import Change, OnChange
from tfper._writing import Plan, Ring
from tfper._xla import Lifetime, ReadableArray, Rows, Variables

OFF_PERIOD = 32
"""A bit beside DRAWABLE: the frame's position in its episode is no multiple of `period`."""

_STEPS_AT_ONCE = 16


class Padded(EpisodeRule):
    """`windows="padded"`: a window is drawable once it is whole, or its episode is over.

    Its first frame must lie on the period, and be no boundary frame (B). With `num_steps=3`, and
    episodes that end by a terminal (T) and by a time limit (L):

        frame      0  1  2T 3B | 0  1  2L 3B | 0  1  2
        drawable   x  x  x  .  | x  x  x  .  | x  .  .
        period=2   x  .  x  .  | x  .  x  .  | x  .  .
    """

    can_merge = False  # XLA would copy the arrays that it reads and then writes.
    pads = True

    def __init__(self, variables: Variables, options: Options, flags: ReadableArray | None) -> None:
        # OFF_PERIOD must be saved: it cannot be derived once an episode's start is overwritten.
        self._lifetime = Lifetime.CLEARED if options.period > 1 else Lifetime.DERIVED
        super().__init__(variables, options, flags)
        self._running = variables.declare("running_episodes", tf.int64, [options.batch_size])
        """The number of frames so far in each environment's episode, or 0 between two episodes."""

    def has_frames(self, ring: Ring, num_steps: int) -> tf.Tensor:
        return ring.longest >= (1 if num_steps <= ring.length else num_steps)

    def evaluate(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int) -> tf.Tensor:
        # A frame of the running episode needs `num_steps - 1` followers. A frame with at least
        # `running` followers belongs to a finished episode, so it needs no more.
        running = tf.gather(self._running.read(), ring.environments_of(slots))
        needed = tf.cast(tf.minimum(running, tf.cast(num_steps - 1, tf.int64)), tf.int32)
        is_step = self._flags.read(slots, lambda flags: ~f.has(flags, f.BOUNDARY))
        return self._is_on_period(ring, slots) & is_step & ring.has_followers(slots, needed)

    def reevaluate(self, ring: Ring, slots: Rows) -> tf.Tensor:
        """It also keeps the count, since some of the windows may be drawable already."""
        drawable = self.evaluate(ring, slots.indices, self.num_steps)
        old = self._window_bits.read(slots.indices)
        self.num_drawable.add(slots.count(drawable) - slots.count(f.has(old, DRAWABLE)))
        self._window_bits.write(slots, old & OFF_PERIOD | tf.cast(drawable, tf.uint8))
        return drawable

    def add(self, plan: Plan, flags: tf.Tensor | None, on_change: OnChange) -> None:
        self._uncount_overwritten(plan)
        running = plan.read_state(self._running)
        positions = plan.steps_since(f.has(flags, f.START), running)
        now_running = tf.where(f.has(flags, f.LAST), tf.zeros_like(positions), positions + 1)
        plan.write_state(self._running, now_running)
        off_period = f.bit(tf.not_equal(tf.truncatemod(positions, self._period), 0), OFF_PERIOD)
        self._window_bits.write(plan.slots, tf.cast(off_period, tf.uint8))

        # A new frame is drawable at once if this very add has ended its episode.
        earlier = plan.earlier_slots(self.num_steps - 1)
        new = Change(plan.slots, self.reevaluate(plan.after, plan.slots))
        completed = Change(earlier, self.reevaluate(plan.after, earlier))
        on_change(new, completed)

        # If the running episode is no longer than this add, the one before it has ended.
        is_over = plan.read_state(self._running) <= tf.cast(plan.steps, tf.int64)
        lengths = tf.where(is_over & (plan.steps > 0), running, tf.zeros_like(running))
        self._allow_tails(plan.after, plan.before.newest(plan.environments), lengths, on_change)

    def end_episodes(self, ring: Ring, chosen: tf.Tensor, on_change: OnChange) -> None:
        lengths = self._running.read() * tf.cast(chosen, tf.int64)
        self._running.assign(self._running.read() - lengths)
        self._allow_tails(ring, ring.newest(tf.range(ring.num_environments)), lengths, on_change)

    def _is_on_period(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        return ring.holds(slots) & ~self._window_bits.read(slots, lambda x: f.has(x, OFF_PERIOD))

    def _allow_tails(
        self, ring: Ring, last_slots: tf.Tensor, lengths: tf.Tensor, on_change: OnChange
    ) -> None:
        """Reevaluates the last `num_steps - 1` windows of episodes that have just ended.

        They were not whole, and so not drawable. `last_slots` holds each environment's newest slot
        before this change. `lengths` holds how many frames its episode had then, or 0 if that
        episode has not just ended.
        """
        lengths = tf.cast(tf.minimum(lengths, tf.cast(self.num_steps - 1, tf.int64)), tf.int32)
        width = min(_STEPS_AT_ONCE, ring.length)

        def allow(done: tf.Tensor) -> list[tf.Tensor]:
            steps = done + tf.range(width)[:, None]
            slots = ring.earlier(last_slots, tf.minimum(steps, ring.length))
            rows = Rows(tf.reshape(slots, [-1]), tf.reshape(steps < lengths, [-1]))
            on_change(Change(rows, self.reevaluate(ring, rows)))
            return [done + width]

        tf.while_loop(lambda done: done < tf.reduce_max(lengths), allow, [0])
