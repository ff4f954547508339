"""Keeps the sum tree in step with the priorities and window rules, and draws slots from it.

The invariant: a slot's leaf is its priority's mass if its window is allowed, and otherwise zero.
"""

from collections.abc import Callable

import tensorflow as tf

from tfper._episodes.marks import Marks, Steps
from tfper._inputs import checks
from tfper._inputs.options import Options
from tfper._math import descent, levels
from tfper._sampling import episode_rules, masses
from tfper._sampling.extremes import Extreme
from tfper._sampling.priorities import Priorities
from tfper._state.nodes import Nodes
from tfper._writing.plans import Plan
from tfper._writing.ring import Ring
from tfper._xla import loops
from tfper._xla.arrays import Rows
from tfper._xla.sizes import Count
from tfper._xla.variables import Variables


class Sampler:
    """Everything about a shard that decides what is drawn."""

    def __init__(self, variables: Variables, options: Options, marks: Marks | None) -> None:
        self._descent = descent.draw_stratified if options.stratified else descent.draw_independent
        checks.choice("prioritization", options.prioritization, masses.RULES)
        self.mass_rule = masses.RULES[options.prioritization](variables, options)
        self.priorities = Priorities(variables, options, self.mass_rule)
        self.windows = episode_rules.RULES[options.windows](variables, options, marks)
        self.nodes = Nodes(variables, "nodes", levels.SUM, options.capacity)
        self._least_mass = None
        if options.normalize == "buffer":
            self._least_mass = Extreme(variables, "least_mass", levels.MIN, options.capacity)

    def add(
        self,
        plan: Plan,
        steps: Steps | None,
        errors: tf.Tensor | None,
        default: tf.Tensor | None = None,
    ) -> None:
        """Ends the windows that start where the new frames go, and opens those they complete."""
        finish = self.windows.prepare(plan, lambda slots: self._refresh(plan.after, slots))
        completed, allowed = self.windows.add(plan, steps)
        self.priorities.add(plan, errors, default)
        self.nodes.clear_and_write(plan.slots, completed, self._masses(completed.indices, allowed))
        self._refresh_extremes(plan.after, tf.concat([plan.slots.indices, completed.indices], 0))
        finish()

    def end_episodes(self, ring: Ring, chosen: tf.Tensor) -> None:
        self.windows.end_episodes(ring, chosen, lambda slots: self._refresh(ring, slots))

    def update(self, ring: Ring, keys: tf.Tensor, errors: tf.Tensor) -> None:
        self._refresh(ring, Rows(self.priorities.update(ring, keys, errors)))

    def draw(
        self, seed: tf.Tensor, counter: tf.Tensor, count: Count
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns `count` slots, their masses, and the total mass."""
        slots = self.nodes.draw(self._descent, seed, counter, count)
        return slots, *self.nodes.leaves_and_root(slots)

    def least_mass(self, drawn: tf.Tensor) -> tf.Tensor:
        """The mass whose weight is 1, given the masses in a batch."""
        return self._least_mass.value() if self._least_mass else tf.reduce_min(drawn)

    def set_num_steps(self, ring: Callable[[], Ring], num_steps: int) -> None:
        """Makes the tree describe windows of `num_steps`, if there are frames enough for one.

        `ring` is a function, so that the loop reads the counters itself and is handed no tensors.
        """
        length = min(num_steps, ring().length)

        def is_due() -> tf.Tensor:
            enough = self.windows.has_frames(ring(), num_steps)
            return enough & tf.not_equal(self.windows.num_steps, length)

        def change() -> None:
            self.windows.set_num_steps(length)
            self.rebuild(ring())

        if not self.windows.fixed:
            loops.repeat_while(is_due, change)

    def has_mass(self, ring: Ring, num_steps: int) -> tf.Tensor:
        """Whether a window of `num_steps` could be drawn. For a new length it searches for one."""
        if self.windows.fixed:
            return self.nodes.root() > 0
        same = tf.equal(self.windows.num_steps, num_steps)

        def search(slots: Rows, found: tf.Tensor) -> tf.Tensor:
            allowed = self.windows.judge(ring, slots.indices, num_steps)
            return found | tf.reduce_any(self._masses(slots.indices, allowed) > 0)

        return ring.fold(search, same & (self.nodes.root() > 0), lambda found: same | found)

    def refit(self, ring: Ring) -> None:
        """Shows the mass rule all priorities, and then has it give every mass anew."""
        slots = tf.range(ring.capacity)
        # A window that is ruled out is never updated, and would hold a top rank for ever.
        out = self.windows.ruled_out(ring, slots)
        self.mass_rule.fit(tf.where(out, tf.zeros([], tf.uint32), self.priorities.read(slots)))
        self.rebuild(ring)

    def rebuild(self, ring: Ring) -> None:
        """Recomputes everything that is derived from the stored frames' priorities."""

        def refresh(slots: Rows, count: tf.Tensor) -> tf.Tensor:
            run = Rows(slots.indices, start=slots.indices[0])
            allowed, _ = self.windows.settle(ring, run)
            self._refresh(ring, run)
            return count + slots.count(allowed)

        self.windows.num_allowed.assign(tf.cast(ring.fold(refresh, 0), tf.int64))

    def _masses(self, slots: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
        """Returns what the leaves of `slots` should hold."""
        return tf.where(allowed, self.mass_rule.mass(self.priorities.read(slots)), 0.0)

    def _refresh(self, ring: Ring, slots: Rows) -> None:
        self.nodes.write(
            slots, self._masses(slots.indices, self.windows.allowed(ring, slots.indices))
        )
        self._refresh_extremes(ring, slots.indices)

    def _refresh_extremes(self, ring: Ring, slots: tf.Tensor) -> None:
        def read(slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            mass = self.nodes.leaves(slots)
            return mass, mass > 0

        self.priorities.refresh(ring, slots)
        if self._least_mass:
            self._least_mass.refresh(slots, read)
