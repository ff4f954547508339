"""Decides which slots start a window that may be drawn, whatever its priority."""

from collections.abc import Sequence

import tensorflow as tf

from tfper._inputs.options import EPISODE_FIELDS, Options
from tfper._sampling import episodes
from tfper._writing.ring import Ring
from tfper._writing.writers import Plan
from tfper._xla.arrays import Array
from tfper._xla.variables import Variables


class Windows:
    """The window length last drawn, the episode rule, and `period`."""

    def __init__(self, variables: Variables, options: Options) -> None:
        self._period = options.period
        self._episode_rule = episodes.RULES.get(options.windows or "")
        self._episode_fields = [options.fields.index(name) or 0 for name in EPISODE_FIELDS]
        self._num_steps = variables.declare("num_steps", tf.uint32, initial=1)
        if self._episode_rule:
            self._marks = Array(variables, "marks", tf.uint16, [options.capacity])

    @property
    def num_steps(self) -> tf.Tensor:
        return tf.cast(self._num_steps.read(), tf.int32)

    def set_num_steps(self, num_steps: int) -> None:
        self._num_steps.assign(num_steps)

    def add(self, plan: Plan, values: Sequence[tf.Tensor]) -> None:
        """Notes where the episodes stand in new frames."""
        if rule := self._episode_rule:
            step = episodes.Step.of(*[values[i] for i in self._episode_fields])
            marks = self._marks.read(plan.back(1).indices, lambda last: rule.mark(step, last))
            self._marks.write(plan.slots, marks)

    def allowed(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor) -> tf.Tensor:
        """Whether the window at each slot is stored whole, and not ruled out."""
        return ring.has_followers(slots, num_steps - 1) & ~self.ruled_out(ring, slots, num_steps)

    def ruled_out(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor) -> tf.Tensor:
        """Whether it is certain that a slot starts no window, whatever frames may follow."""
        out = ~ring.holds(slots)
        if self._period > 1:
            out |= tf.not_equal(tf.truncatemod(ring.ids(slots), self._period), 0)
        if rule := self._episode_rule:

            def passes(marks: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
                deciding = ring.later(slots, rule.deciding_step(num_steps))
                return rule.allows(tf.gather(marks, slots), tf.gather(marks, deciding), num_steps)

            out |= ring.has_followers(slots, num_steps - 1) & ~self._marks.inspect(passes, slots)
        return out
