"""One device's part of a buffer. A `Placement` runs its methods as XLA programs."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._episodes.boundaries import Boundaries
from tfper._episodes.tracker import EpisodeTracker
from tfper._inputs import Options
from tfper._inputs.packing import PackedInputs, Packer
from tfper._sampling.draws import Draw
from tfper._sampling.sampler import Sampler
from tfper._shard.blocks import OWN_SAMPLER, Block, Errors, unpack_steps_and_flags
from tfper._storage.stacks import CheckedFrames, Stacks
from tfper._storage.storage import Storage
from tfper._types import Nest, Size
from tfper._writing import NO_KEY, Plan, Ring
from tfper._writing.planner import Counters, Planner
from tfper._xla import Count, Lifetime, Variables, kernels, ops

Gathered = list[tf.Tensor | None]
"""The flat fields of some frames, with None for those that were not asked for."""


class _Frames(NamedTuple):
    """What an add brings. The first three fields are the arguments of `Planner.plan`."""

    environments: tf.Tensor | None
    length: int
    steps: tf.Tensor | None
    values: list[tf.Tensor]
    """The flat fields. These and the rest have an element for each frame, row after row."""
    errors: Errors
    known_flags: tf.Tensor | None = None


class Drawn(NamedTuple):
    """What one shard has drawn, before the rows get their weights."""

    items: Nest
    draw: Draw


class Exponents(NamedTuple):
    alpha: tf.Tensor
    assigned_beta: tf.Tensor
    """It is -1 while the constructor's `beta` holds."""


class Shard:
    """A planner, a storage, an episode tracker and samplers. Its arguments have been checked.

    In an add, the planner says which slots the frames take. The tracker stores where they stand in
    their episodes, the sampler updates the sum tree, and the storage keeps their fields. In a
    draw, the sampler chooses slots, and the storage gathers their frames. An argument
    `index` selects a sampler, where 0 is the buffer's own.
    """

    def __init__(self, variables: Variables, options: Options) -> None:
        self.variables = variables
        self.options = options
        self.kind: object = options, variables.tuning
        self.float64_arguments = options.fields.float64_names()
        self.block_packer = Packer([*options.fields.specs, tf.TensorSpec([], tf.int32)])
        self.planner = Planner(variables, options)
        self.ring = self.planner.ring
        stacks = Stacks(variables, options) if options.frame_stack else None
        self.storage = stacks or Storage(variables, options.fields.specs, options.capacity)
        self.episodes = EpisodeTracker(variables, options) if options.follows_episodes else None
        flags = self.episodes.stored if self.episodes else None
        self.sampler = Sampler(variables, options, flags)
        self.samplers = [self.sampler]
        for index, (_, own) in enumerate(options.samplers, 1):
            with variables.scope(f"sampler_{index}_"):
                self.samplers.append(Sampler(variables, own, flags))
        self.edits = variables.declare("edits", tf.int64, lifetime=Lifetime.DERIVED)
        """Counts the calls of `update_frames`, so that a save notices one."""

    def add(
        self,
        inputs: PackedInputs,
        priorities: tf.Tensor | None,
        environments: tf.Tensor | None = None,
        may_refuse: bool = False,
    ) -> tf.Tensor | None:
        """Adds one frame for each of `environments`, or for all.

        With `may_refuse` it adds none unless all meet the storage's constraint, and returns that.
        """
        values = self.options.fields.packer.unpack(inputs)
        frames = _Frames(
            environments, length=1, steps=None, values=values, errors={OWN_SAMPLER: priorities}
        )
        return self._add(frames, may_refuse)

    def add_block(self, block: Block, may_refuse: bool = False) -> tf.Tensor | None:
        """Like `add`, for several steps of each environment."""
        return self._add(self._unpack(block), may_refuse)

    def add_block_of_sequence(self, block: Block, defaults: tf.Tensor) -> tf.Tensor:
        """Adds a block with these default priorities, one for each sampler, and returns them.

        All blocks of one sequence share their defaults. The first block is passed -1s, which ask
        for the samplers' current defaults.
        """
        current = tf.stack([sampler.priorities.default() for sampler in self.samplers])
        defaults = tf.where(defaults < 0, tf.bitcast(current, tf.float32), defaults)
        self._add(self._unpack(block), may_refuse=False, defaults=tf.bitcast(defaults, tf.uint32))
        return defaults

    def can_add_block(self, block: Block, overlap: tf.Tensor) -> tf.Tensor:
        """Whether a block meets the storage's constraint, from its step `overlap` on."""
        frames = self._unpack(block)
        violations = tf.reshape(self._check(frames).violations, [-1, frames.length])
        return ~tf.reduce_any(violations & (tf.range(frames.length) >= overlap))

    def end_episodes(self, chosen: tf.Tensor) -> None:
        self.mark_newest(chosen, f.BREAK_AHEAD)
        for sampler in self.samplers:
            sampler.end_episodes(self.ring(), chosen)

    def mark_newest(self, chosen: tf.Tensor, flag: int) -> None:
        assert self.episodes
        self.episodes.mark_newest(chosen, flag)

    def owes_reset(self) -> tf.Tensor:
        if self.episodes is None:
            return tf.zeros([self.options.batch_size], tf.bool)
        return self.episodes.owes_reset()

    def mark_restored(self, owed_reset: tf.Tensor, copied: tf.Tensor | None = None) -> None:
        """Follows a restore or a clear, or a copy into the environments that `copied` marks."""
        if self.episodes:
            by_copy = copied is not None
            self.episodes.mark_restored(copied if by_copy else True, owed_reset, by_copy)

    def continue_episodes(self) -> None:
        if self.episodes:
            self.episodes.forget_restore()

    def newest_flags(self) -> tf.Tensor:
        assert self.episodes
        return self.episodes.newest.read()

    def sample(
        self,
        replica: Size,
        count: Count | None,
        count_masked: bool,
        index: int,
        num_steps: int | None,
        fields: Sequence[int] | None,
    ) -> tuple[Drawn, tf.Tensor]:
        """Chooses windows and gathers their frames. Returns both, and the draw's summary."""
        sampler = self.samplers[index]
        sampler.set_num_steps(self.ring, num_steps or 1)

        def choose() -> Draw:
            return sampler.draw(self.ring(), replica, count, num_steps, count_masked)

        draw = kernels.merged(count.computed if count else 1, choose)
        ring = self.ring()
        valid = draw.found
        if num_steps and self.episodes and sampler.window_rule.pads:
            kept = self.episodes.same_episode(ring, draw.slots)
            valid &= tf.reshape(kept, [-1])
            draw = draw._replace(ids=tf.where(kept, draw.ids, -1))
        return Drawn(self.gather(ring, draw.slots, valid, fields), draw), draw.summary()

    def gather(
        self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor, fields: Sequence[int] | None = None
    ) -> Gathered:
        """Returns the frames at `slots` of any shape: the `fields` with these indices, or all.

        A frame is zeros where `valid` is false, which is a scalar or a flat vector.
        """
        specs = self.options.fields.specs
        fields = range(len(specs)) if fields is None else fields
        values = self.storage.read(ring, tf.reshape(slots, [-1]), valid, fields)
        outer = [size or tf.shape(slots)[axis] for axis, size in enumerate(slots.shape)]
        shaped = {i: tf.reshape(x, [*outer, *specs[i].shape]) for i, x in values.items()}
        return [shaped.get(i) for i in range(len(specs))]

    def count_masked_rows(self, keys: tf.Tensor, index: int) -> None:
        masked = tf.cast(tf.equal(keys, NO_KEY), tf.int32)
        self.samplers[index].masked_rows.add(tf.reduce_sum(masked))

    def update_priorities(self, keys: tf.Tensor, errors: tf.Tensor, index: int) -> None:
        sampler = self.samplers[index]
        kernels.merged(keys.shape.num_elements(), lambda: sampler.update(self.ring(), keys, errors))
        sampler.mass_rule.after_update(lambda: self.refit(index))

    def read(
        self, keys: tf.Tensor, fields: Sequence[int] | None = None
    ) -> tuple[Gathered, tf.Tensor]:
        """Returns `fields` of the frames of a vector of keys, and which keys are live."""
        ring = self.ring()
        slots, live = ring.locate(keys)
        return self.gather(ring, slots, live, fields), live

    def all_frames(self, offsets: tf.Tensor) -> tuple[Gathered, tf.Tensor]:
        """Returns each environment's frames, counted from its oldest, and how many all hold."""
        ring = self.ring()
        slots = ring.locate(ring.from_oldest(offsets).keys).slots
        return self.gather(ring, slots, tf.constant(True)), tf.reduce_min(ring.lengths)

    def priorities(self, keys: tf.Tensor, index: int) -> tf.Tensor:
        slots, live = self.ring().locate(keys)
        bits = self.samplers[index].priorities.read(slots)
        return tf.bitcast(tf.where(live, bits, 0), tf.float32)

    def is_drawable(self, keys: tf.Tensor, index: int) -> tf.Tensor:
        ring = self.ring()
        slots, live = ring.locate(keys)
        return live & self.samplers[index].window_rule.drawable(ring, slots)

    def shares(self, replica: Size, keys: tf.Tensor, index: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each key's share of the mass, and the summary `[1]` if there is any, or `[0]`."""
        slots, live = self.ring().locate(keys)
        mass, total = self.samplers[index].nodes.leaves_and_root(slots)
        return tf.where(live & (mass > 0), mass / total, 0.0), tf.sign(total)[None]

    def can_sample(self, replica: Size, num_steps: int, index: int) -> tuple[tuple[()], tf.Tensor]:
        """Returns no result, and a summary for `run_jointly`.

        The summary has three floats: whether the shard can draw, and the high and the low bits of
        its number of frames. One float32 could not hold that number exactly.
        """
        ring = self.ring()
        can_draw = self.samplers[index].can_draw(ring, num_steps)
        summary = tf.cast(can_draw, tf.int32), ring.size & -4096, ring.size & 4095
        return (), tf.cast(tf.stack(summary), tf.float32)

    def num_frames(self) -> tf.Tensor:
        return tf.cast(self.ring().size, tf.int64)

    def counters(self) -> Counters:
        return self.planner.counters()

    def set_alpha(self, alpha: tf.Tensor, index: int) -> None:
        sampler = self.samplers[index]
        stored = sampler.mass_rule.alpha
        valid = (alpha >= 0) & tf.math.is_finite(alpha)
        stored.assign(tf.where(valid, tf.abs(alpha), stored.read()))
        sampler.update_masses(self.ring())

    def set_beta(self, beta: tf.Tensor, index: int) -> None:
        stored = self.samplers[index].assigned_beta
        stored.assign(tf.where((beta >= 0) & tf.math.is_finite(beta), beta, stored.read()))

    def unset_beta(self, index: int) -> None:
        self.samplers[index].assigned_beta.assign(-1.0)

    def exponents(self, index: int) -> Exponents:
        sampler = self.samplers[index]
        return Exponents(sampler.mass_rule.alpha.read(), sampler.assigned_beta.read())

    def refit(self, index: int) -> None:
        self.samplers[index].refit(self.ring())

    def clear(self) -> None:
        self.planner.retire_keys()
        self.variables.reset(Lifetime.CLEARED, Lifetime.DERIVED)
        self.mark_restored(self.owes_reset())

    def snapshot(self, names: list[str]) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns the counts of adds and of edits, and copies of the named variables."""
        counters = self.planner.counters()
        copies = {name: self.variables.declared[name].read() for name in names}
        all_adds = counters.first_key + tf.reduce_sum(counters.adds)
        return tf.stack([all_adds, self.edits.read()]), copies

    def derive(self) -> None:
        """Recomputes all that a checkpoint leaves out."""
        self.variables.reset(Lifetime.DERIVED)
        for sampler in self.samplers:
            if fixed := sampler.window_rule.fixed_num_steps:
                sampler.window_rule.set_num_steps(fixed)
            sampler.rebuild(self.ring())

    def _unpack(self, block: Block) -> _Frames:
        """Returns the frames of a block as flat vectors, with any boundary frames inserted."""
        rows, length = block.inputs.outer_shape(axes=2)
        inputs = ops.map_leaves(_join_axes, block.inputs)
        errors = ops.map_leaves(_join_axes, block.priorities)
        if block.steps is None:
            *values, words = self.block_packer.unpack(inputs)
            steps, known_flags = unpack_steps_and_flags(words, rows)
        else:
            values = self.options.fields.packer.unpack(inputs)
            steps = block.steps
            known_flags = ops.map_leaves(_join_axes, block.known_flags)
        frames = _Frames(block.environments, length, steps, values, errors, known_flags)
        return frames if block.finals is None else self._with_boundaries(frames, block.finals)

    def _with_boundaries(self, frames: _Frames, finals: list[tf.Tensor]) -> _Frames:
        """Puts a boundary frame after each end, which holds that step's final observation."""
        assert self.episodes
        ends = self.episodes.stream.ends(frames.values).is_end
        boundaries = Boundaries(tf.reshape(ends, finals[0].shape[:2]), frames.steps)
        by_field = dict(zip(self.options.final_indices, map(_join_axes, finals), strict=True))
        known_flags = frames.known_flags
        if known_flags is not None:
            known_flags = boundaries.insert(known_flags, known_flags & f.FROM_SOURCE)
        return frames._replace(
            length=2 * frames.length,
            steps=boundaries.steps,
            values=[boundaries.insert(x, by_field.get(i)) for i, x in enumerate(frames.values)],
            errors=ops.map_leaves(boundaries.insert, frames.errors),
            known_flags=known_flags,
        )

    def _add(
        self, frames: _Frames, may_refuse: bool, defaults: tf.Tensor | None = None
    ) -> tf.Tensor | None:
        """With `may_refuse`, it returns whether the frames fit, and adds none if they do not."""
        if not may_refuse:
            plan = self._plan(frames)
            flags = self._add_metadata(frames, plan.size, defaults)
            self.storage.add(plan, frames.values, flags)
            return None
        checked = self._check(frames)
        fits = ~tf.reduce_any(checked.violations)
        one_if_fits = tf.cast(fits, tf.int32)
        steps = one_if_fits if frames.steps is None else frames.steps * one_if_fits
        frames = frames._replace(steps=steps)
        plan = self._plan(frames)
        self._add_metadata(frames, plan.size, defaults)
        checked.add(plan)
        return fits

    def _add_metadata(
        self, frames: _Frames, size: int, defaults: tf.Tensor | None
    ) -> tf.Tensor | None:
        """Stores all but the fields of `size` frames, and returns their episode flags."""

        def add() -> tf.Tensor | None:
            plan = self._plan(frames)  # A plan that is made inside the kernel needs no launches.
            flags = None
            if self.episodes:
                flags = self.episodes.flags_of_add(plan, frames.values, frames.known_flags)
                self.episodes.add(plan, flags)
            for index, sampler in enumerate(self.samplers):
                default = None if defaults is None else defaults[index]
                sampler.add(plan, flags, frames.errors.get(index), default)
            self.planner.commit(plan)
            return flags

        can_merge = defaults is None and all(x.window_rule.can_merge for x in self.samplers)
        return kernels.merged(size if can_merge else None, add)

    def _plan(self, frames: _Frames) -> Plan:
        return self.planner.plan(frames.environments, frames.length, frames.steps)

    def _check(self, frames: _Frames) -> CheckedFrames:
        assert self.episodes and isinstance(self.storage, Stacks)
        plan = self._plan(frames)
        flags = self.episodes.flags_of_add(plan, frames.values, frames.known_flags)
        return self.storage.check(plan, frames.values, flags)


def _join_axes(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [x.shape[0] * x.shape[1], *x.shape.as_list()[2:]])
