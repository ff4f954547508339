"""Keeps the sum tree in step with the priorities and the window rule, and draws slots from it.

The invariant: a slot's leaf is its priority's mass if its window is drawable, and otherwise zero.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfper._inputs import Options, checks
from tfper._math import descent, levels
from tfper._sampling import episode_rules, masses, padded, usable_steps
from tfper._sampling.draws import Cause, Draw
from tfper._sampling.extremes import Extreme
from tfper._sampling.priorities import Priorities
from tfper._sampling.windows import Change, WindowRule
from tfper._state.nodes import Nodes
from tfper._types import Size
from tfper._writing import NO_KEY, Plan, Ring
from tfper._xla import Count, ReadableArray, Rows, Variables, loops

WINDOW_RULES: dict[str | None, type[WindowRule]] = {
    "n_step": episode_rules.NStep,
    "in_episode": episode_rules.InEpisode,
    "padded": padded.Padded,
    "transitions": usable_steps.UsableSteps,
    "any": WindowRule,
}


class Sampler:
    """Chooses slots. It owns all state that decides what is drawn, and never touches a frame."""

    def __init__(self, variables: Variables, options: Options, flags: ReadableArray | None) -> None:
        self._descent = descent.draw_stratified if options.stratified else descent.draw_independent
        checks.choice("prioritization", options.prioritization, masses.RULES)
        self.mass_rule: masses.MassRule = masses.RULES[options.prioritization](variables, options)
        self.window_rule = WINDOW_RULES[options.windows](variables, options, flags)
        self.priorities = Priorities(variables, options, self.mass_rule, self.window_rule)
        self.nodes = Nodes(variables, "nodes", levels.SUM, options.capacity)
        self._least_mass = None
        if options.normalize == "buffer":
            self._least_mass = Extreme(variables, "least_mass", levels.MIN, options.capacity)
        self._seed = variables.declare("seed", tf.int64, initial=options.seed)
        self._draws = variables.declare("draws", tf.int64)
        self.masked_rows = variables.declare("masked_rows", tf.int64)
        self.assigned_beta = variables.declare("beta", tf.float32, initial=-1)
        """The value last assigned to `beta`, or -1 while that of the constructor holds."""

    def add(
        self,
        plan: Plan,
        flags: tf.Tensor | None,
        errors: tf.Tensor | None,
        default: tf.Tensor | None,
    ) -> None:
        """Gives new frames their priorities, and updates the leaves of the windows they change."""
        self.priorities.add(plan, errors, default)
        self.window_rule.add(plan, flags, functools.partial(self._write_leaves, plan.after))

    def end_episodes(self, ring: Ring, chosen: tf.Tensor) -> None:
        self.window_rule.end_episodes(ring, chosen, functools.partial(self._write_leaves, ring))

    def update(self, ring: Ring, keys: tf.Tensor, errors: tf.Tensor) -> None:
        slots = self.priorities.update(ring, keys, errors)
        self._write_leaves(ring, Change(Rows(slots), self.window_rule.drawable(ring, slots)))

    def draw(
        self,
        ring: Ring,
        replica: Size,
        count: Count | None,
        num_steps: int | None,
        count_masked: bool,
    ) -> Draw:
        """Chooses `count` windows of `num_steps`. A size of None leaves that axis out.

        Only a draw that finds a window moves the random stream on. One that finds none adds its
        rows to `masked_rows` if `count_masked` is set.
        """
        counter = tf.stack([self._draws.read(), tf.cast(replica, tf.int64)])
        slots = self.nodes.draw(self._descent, self._seed.read(), counter, count or Count(1))
        mass, total = self.nodes.leaves_and_root(slots)
        enough = self.window_rule.has_frames(ring, num_steps or 1)
        found = enough & (total > 0)
        self._draws.add(found)
        if count_masked:
            self.masked_rows.add(tf.where(found, 0, tf.size(slots)))

        rows = [] if count is None else [count.computed]
        slots = tf.reshape(slots, rows)
        mass = tf.reshape(mass, rows)
        starts = slots if num_steps is None else slots[..., None]
        steps = 0 if num_steps is None else tf.range(num_steps)
        num_drawable = self.window_rule.num_drawable.read()
        cause = tf.where(num_drawable > 0, Cause.ALL_ZERO, Cause.RULED_OUT)
        cause = tf.where(enough, cause, tf.where(ring.longest > 0, Cause.TOO_FEW, Cause.EMPTY))
        least_mass = self._least_mass.value() if self._least_mass else tf.reduce_min(mass)
        return Draw(
            slots=ring.later(starts, tf.minimum(steps, ring.length)),
            ids=tf.where(found, ring.ids(starts) + tf.cast(steps, tf.int64), -1),
            keys=tf.where(found, ring.keys(slots), NO_KEY),
            cause=tf.where(found, Cause.NONE, cause),
            shares=mass / total,
            log_shares=tf.math.log(mass) - tf.math.log(total),
            least_log_share=tf.math.log(least_mass) - tf.math.log(total),
            num_drawable=tf.cast(num_drawable, tf.float32),
            assigned_beta=self.assigned_beta.read() if self.mass_rule.weighted else tf.zeros([]),
        )

    def set_num_steps(self, ring: Callable[[], Ring], num_steps: int) -> None:
        """Makes the tree describe windows of `num_steps`, if there are frames enough for one.

        `ring` is a function, so that the loop reads the counters itself and is handed no tensors.
        """
        rule = self.window_rule
        length = min(num_steps, ring().length)

        def is_due() -> tf.Tensor:
            return rule.has_frames(ring(), num_steps) & tf.not_equal(rule.num_steps, length)

        def change() -> None:
            rule.set_num_steps(length)
            self.rebuild(ring())

        if not rule.fixed_num_steps:
            loops.repeat_while(is_due, change)

    def can_draw(self, ring: Ring, num_steps: int) -> tf.Tensor:
        """Whether a window of `num_steps` could be drawn. For a new length it searches for one."""
        rule = self.window_rule
        enough = rule.has_frames(ring, num_steps)
        has_mass = self.nodes.root() > 0
        if rule.fixed_num_steps:
            return enough & has_mass
        if num_steps > ring.length:
            return tf.constant(False)
        same = tf.equal(rule.num_steps, num_steps)

        def search(slots: Rows, found: tf.Tensor) -> tf.Tensor:
            change = Change(slots, rule.evaluate(ring, slots.indices, num_steps))
            return found | tf.reduce_any(self._leaves(change) > 0)

        return enough & ring.fold(search, same & has_mass, lambda found: same | found)

    def refit(self, ring: Ring) -> None:
        """Shows the mass rule all priorities, and then has it give every mass anew."""
        slots = tf.range(ring.capacity)
        # A window that is ruled out is never updated, and would hold a top rank for ever. One that
        # waits for its last frames does count, since a few adds will complete it.
        out = self.window_rule.ruled_out(ring, slots)
        self.mass_rule.fit(tf.where(out, tf.zeros([], tf.uint32), self.priorities.read(slots)))
        self.update_masses(ring)

    def update_masses(self, ring: Ring) -> None:
        """Recomputes all leaves, in a pass over the slots. The drawable windows stay the same."""

        def refresh(slots: Rows, unused: tf.Tensor) -> tf.Tensor:
            run = Rows(slots.indices, start=slots.indices[0])
            self._write_leaves(ring, Change(run, self.window_rule.drawable(ring, run.indices)))
            return unused

        ring.fold(refresh, 0)

    def rebuild(self, ring: Ring) -> None:
        """Recomputes which windows are drawable, and all leaves, in a pass over the slots."""

        def refresh(slots: Rows, count: tf.Tensor) -> tf.Tensor:
            run = Rows(slots.indices, start=slots.indices[0])
            drawable = self.window_rule.reevaluate(ring, run)
            self._write_leaves(ring, Change(run, drawable))
            return count + slots.count(drawable)

        self.window_rule.num_drawable.assign(tf.cast(ring.fold(refresh, 0), tf.int64))

    def _leaves(self, change: Change) -> tf.Tensor:
        """Returns what the leaves of the changed slots should hold."""
        if change.drawable is None:
            return tf.zeros_like(change.slots.indices, tf.float32)
        mass = self.mass_rule.mass(self.priorities.read(change.slots.indices))
        return tf.where(change.drawable, mass, 0.0)

    def _write_leaves(self, ring: Ring, first: Change, second: Change | None = None) -> None:
        """Restores the invariant at the changed slots, and updates the trees of extremes."""
        slots = first.slots.indices
        if second is None:
            self.nodes.write(first.slots, self._leaves(first))
        else:
            values = self._leaves(first)
            later = self._leaves(second)
            self.nodes.write_two(first.slots, values, second.slots, later)
            slots = tf.concat([slots, second.slots.indices], 0)

        def read_masses(slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            mass = self.nodes.leaves(slots)
            return mass, mass > 0

        self.priorities.refresh(ring, slots)
        if self._least_mass:
            self._least_mass.refresh(slots, read_masses)
