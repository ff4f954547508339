"""The episode rules. Each judges a window once, from the marks, and keeps its verdict."""

import abc
from collections.abc import Callable

import tensorflow as tf

from tfper._episodes import marks as m
from tfper._episodes.marks import Marks, Steps
from tfper._inputs.options import Options
from tfper._sampling.windows import Refresh, Windows
from tfper._writing.plans import Plan
from tfper._writing.ring import Ring
from tfper._xla import loops
from tfper._xla.arrays import Array, Rows
from tfper._xla.variables import Lifetime, Variables

_STEPS_AT_ONCE = 16


class EpisodeRule(Windows, abc.ABC):
    """No window starts on a boundary frame. A subclass says what else it must be like."""

    def __init__(self, variables: Variables, options: Options, marks: Marks | None) -> None:
        super().__init__(variables, options, marks)
        assert marks
        self._stored = marks.stored
        self._verdicts = Array(
            variables, "verdicts", tf.uint8, [options.capacity], lifetime=Lifetime.DERIVED
        )

    def allowed(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        return self._verdicts.read(slots, lambda verdicts: tf.cast(verdicts, tf.bool))

    def judge(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int) -> tf.Tensor:
        return self._stored.inspect(lambda all_, at: self._judge(all_, ring, at, num_steps), slots)

    def settle(self, ring: Ring, slots: Rows) -> tuple[tf.Tensor, tf.Tensor]:
        verdicts = self.judge(ring, slots.indices, self.num_steps)
        self._verdicts.write(slots, tf.cast(verdicts, tf.uint8))
        return verdicts, slots.count(verdicts)

    def _note(self, plan: Plan, steps: Steps) -> tf.Tensor | int:
        self._verdicts.write(plan.slots, tf.zeros([plan.size], tf.uint8))
        return super()._note(plan, steps)

    @abc.abstractmethod
    def _judge(
        self, all_marks: tf.Tensor, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int
    ) -> tf.Tensor: ...


class InEpisode(EpisodeRule):
    """Every frame of a window follows from the one before."""

    _EXCUSE = 0
    """After a frame with these bits, it does not matter what follows."""

    def _judge(
        self, all_marks: tf.Tensor, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int
    ) -> tf.Tensor:
        def walk(step: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
            marks = tf.cast(tf.gather(all_marks, ring.later(slots, step)), tf.int32)
            return tf.where(
                m.has(seen, self._EXCUSE), seen, seen | marks & (m.START | self._EXCUSE)
            )

        first = tf.cast(tf.gather(all_marks, slots), tf.int32) & (m.BOUNDARY | self._EXCUSE)
        seen = loops.for_steps(1, num_steps, walk, first)
        return Windows.judge(self, ring, slots, num_steps) & ~m.has(seen, m.START | m.BOUNDARY)


class NStep(InEpisode):
    """The same up to a true terminal, whose discount of 0 keeps the rest out of any return."""

    _EXCUSE = m.TERMINAL


class Padded(EpisodeRule):
    """A window stops with its episode. So it is allowed once it is whole, or that has ended."""

    can_merge = False  # XLA would copy the arrays that it reads and then writes.

    def __init__(self, variables: Variables, options: Options, marks: Marks | None) -> None:
        super().__init__(variables, options, marks)
        # The frames so far of each environment's episode, or 0 between two episodes.
        self._running = variables.declare("running_episodes", tf.int64, [options.batch_size])

    def has_frames(self, ring: Ring, num_steps: int) -> tf.Tensor:
        return ring.longest >= (1 if num_steps <= ring.length else num_steps)

    def prepare(self, plan: Plan, refresh: Refresh) -> Callable[[], None]:
        super().prepare(plan, refresh)
        before = plan.load(self._running)

        def finish() -> None:
            refresh(plan.slots)
            has_ended = plan.load(self._running) <= tf.cast(plan.steps, tf.int64)
            lengths = tf.where(has_ended & (plan.steps > 0), before, tf.zeros_like(before))
            self._allow_tails(plan.after, plan.before.newest(plan.lanes), lengths, refresh)

        return finish

    def end_episodes(self, ring: Ring, chosen: tf.Tensor, refresh: Refresh) -> None:
        super().end_episodes(ring, chosen, refresh)
        lengths = self._running.read() * tf.cast(chosen, tf.int64)
        self._running.assign(self._running.read() - lengths)
        self._allow_tails(ring, ring.newest(tf.range(ring.environments)), lengths, refresh)

    def settle(self, ring: Ring, slots: Rows) -> tuple[tf.Tensor, tf.Tensor]:
        already = slots.count(self.allowed(ring, slots.indices))
        verdicts, count = super().settle(ring, slots)
        return verdicts, count - already

    def real_frames(self, ring: Ring, windows: tf.Tensor) -> tf.Tensor:
        steps = tf.range(windows.shape.as_list()[-1])
        starts = self._stored.read(tf.reshape(windows, [-1]), lambda marks: m.has(marks, m.START))
        stops = tf.reshape(starts, tf.shape(windows)) | ~ring.has_followers(windows[..., :1], steps)
        stops = tf.where(stops & (steps > 0), steps, tf.size(steps))
        return steps < tf.reduce_min(stops, -1, keepdims=True)

    def _note(self, plan: Plan, steps: Steps) -> tf.Tensor:
        places = plan.since(m.has(steps.marks, m.START), plan.load(self._running))
        plan.store(self._running, tf.where(steps.last, tf.zeros_like(places), places + 1))
        off_period = m.bit(tf.not_equal(tf.truncatemod(places, self._period), 0), m.OFF_PERIOD)
        super()._note(plan, steps._replace(marks=steps.marks + off_period))
        return self.settle(plan.after, plan.slots)[1]

    def _may_start(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        return ring.holds(slots) & ~self._stored.read(slots, lambda x: m.has(x, m.OFF_PERIOD))

    def _judge(
        self, all_marks: tf.Tensor, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int
    ) -> tf.Tensor:
        running = tf.gather(self._running.read(), ring.environments_of(slots))
        needed = tf.cast(tf.minimum(running, tf.cast(num_steps - 1, tf.int64)), tf.int32)
        may_start = ~m.has(tf.gather(all_marks, slots), m.BOUNDARY | m.OFF_PERIOD)
        return ring.holds(slots) & may_start & ring.has_followers(slots, needed)

    def _allow_tails(
        self, ring: Ring, last_slots: tf.Tensor, lengths: tf.Tensor, refresh: Refresh
    ) -> None:
        """Allows the windows that were not whole in episodes of `lengths` that have just ended."""
        lengths = tf.cast(tf.minimum(lengths, tf.cast(self.num_steps - 1, tf.int64)), tf.int32)
        width = min(_STEPS_AT_ONCE, ring.length)

        def allow(done: tf.Tensor) -> list[tf.Tensor]:
            steps = done + tf.range(width)[:, None]
            slots = ring.earlier(last_slots, tf.minimum(steps, ring.length))
            rows = Rows(tf.reshape(slots, [-1]), tf.reshape(steps < lengths, [-1]))
            self.num_allowed.add(self.settle(ring, rows)[1])
            refresh(rows)
            return [done + width]

        tf.while_loop(lambda done: done < tf.reduce_max(lengths), allow, [0])


RULES: dict[str | None, type[Windows]] = {
    "n_step": NStep,
    "in_episode": InEpisode,
    "padded": Padded,
    "any": Windows,
}
"""By the value of `windows`."""
