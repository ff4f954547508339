"""Decides which slots start a window that may be drawn, whatever its priority."""

from collections.abc import Callable

import tensorflow as tf

from tfper._episodes.marks import Marks, Steps
from tfper._inputs.options import Options
from tfper._writing.plans import Plan
from tfper._writing.ring import Ring
from tfper._xla.arrays import Rows
from tfper._xla.variables import Lifetime, Variables

Refresh = Callable[[Rows], None]
"""Brings the tree up to date with windows that have been allowed."""


class Windows:
    """Allows each window that is stored whole and starts on the period. Episode rules refine it."""

    can_merge = True
    """Whether an add still writes in place when it is one merged kernel."""

    def __init__(self, variables: Variables, options: Options, marks: Marks | None) -> None:
        self.fixed, self._period = options.num_steps, options.period
        self._marks = marks
        self._num_steps = variables.declare("num_steps", tf.uint32, initial=self.fixed or 1)
        self.num_allowed = variables.declare("num_allowed", tf.int64, lifetime=Lifetime.DERIVED)

    @property
    def num_steps(self) -> tf.Tensor | int:
        """The window length that the tree describes: the fixed one, or that of the last draw."""
        return self.fixed or tf.cast(self._num_steps.read(), tf.int32)

    def set_num_steps(self, num_steps: int) -> None:
        self._num_steps.assign(num_steps)

    def has_frames(self, ring: Ring, num_steps: int) -> tf.Tensor:
        """Whether there are enough frames for a window."""
        return ring.longest >= num_steps

    def prepare(self, plan: Plan, refresh: Refresh) -> Callable[[], None]:
        """Counts out the windows that an add will end. Returns what must follow that add."""
        self.num_allowed.add(-plan.slots.count(self.allowed(plan.before, plan.slots.indices)))
        return lambda: None

    def add(self, plan: Plan, steps: Steps | None) -> tuple[Rows, tf.Tensor]:
        """Takes in new frames. Returns the windows that they complete, and which are allowed."""
        opened = 0 if steps is None else self._note(plan, steps)
        completed = plan.back(self.num_steps - 1)
        verdicts, gained = self.settle(plan.after, completed)
        self.num_allowed.add(opened + gained)
        return completed, verdicts

    def end_episodes(self, ring: Ring, chosen: tf.Tensor, refresh: Refresh) -> None:
        assert self._marks
        self._marks.end_episodes(chosen)

    def allowed(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        """The verdict on the window at each slot, for the current length."""
        return self.judge(ring, slots, self.num_steps)

    def judge(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int) -> tf.Tensor:
        """Works out the verdict for any length."""
        return self._may_start(ring, slots) & ring.has_followers(slots, num_steps - 1)

    def settle(self, ring: Ring, slots: Rows) -> tuple[tf.Tensor, tf.Tensor]:
        """Updates and returns `allowed`, and for windows just completed how many that gains."""
        verdicts = self.allowed(ring, slots.indices)
        return verdicts, slots.count(verdicts)

    def ruled_out(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        """Whether a slot is off the period, or holds a whole window that is not allowed."""
        whole = ring.has_followers(slots, self.num_steps - 1)
        return ~self._may_start(ring, slots) | (whole & ~self.allowed(ring, slots))

    def real_frames(self, ring: Ring, windows: tf.Tensor) -> tf.Tensor | None:
        """Which frames of `[..., num_steps]` slots are no padding, or None if there is none."""
        return None

    def _note(self, plan: Plan, steps: Steps) -> tf.Tensor | int:
        """Records the new frames' marks. Returns how many of their windows that allows at once."""
        assert self._marks
        self._marks.write(plan, steps.marks)
        return 0

    def _may_start(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        if self._period == 1:
            return ring.holds(slots)
        return ring.holds(slots) & tf.equal(tf.truncatemod(ring.ids(slots), self._period), 0)
