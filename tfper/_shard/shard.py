"""One device's part of a buffer. A `Placement` runs its methods as XLA programs."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._episodes.boundaries import Boundaries
from tfper._episodes.tracker import EpisodeTracker
from tfper._inputs import Options
from tfper._inputs.packing import PackedInputs, Packer
from tfper._sampling.draws import Draw
from tfper._sampling.sampler import Sampler
from tfper._storage.stacks import CheckedFrames, Stacks
from tfper._storage.storage import Storage
from tfper._writing import NO_KEY, Ring
from tfper._writing.planner import Counters, Planner
from tfper._xla import Lifetime, Variables, kernels, ops

FLAG_BITS = f.RECORDED.bit_length()
"""A packed block has a word for each frame: its flags in these bits, its row's steps above."""
Gathered = list[tf.Tensor | None]
"""The flat fields of some frames, with None for those that were not asked for."""
Errors = dict[int, tf.Tensor | None]
"""The errors that come with new frames, by sampler. Without them a sampler uses its default."""


class _Frames(NamedTuple):
    """What an add brings. Each tensor has an element for each frame, row after row."""

    rows: tuple[tf.Tensor | None, int, tf.Tensor | None]
    """The arguments of `Planner.plan`."""
    values: list[tf.Tensor]
    errors: Errors
    known_flags: tf.Tensor | None = None


class Shard:
    """A planner, a storage, an episode tracker and samplers. Its arguments have been checked.

    In an add, the planner says which slots the frames take. The tracker stores where they stand in
    their episodes, the sampler updates the sum tree, and the storage keeps their fields. In a
    draw, the sampler chooses slots, and the storage gathers their frames. An argument
    `index` selects a sampler, where 0 is the buffer's own.
    """

    def __init__(self, variables: Variables, options: Options) -> None:
        self.variables, self.options = variables, options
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
        self, inputs: Any, priorities: Any, environments: Any = None, may_refuse: bool = False
    ) -> tf.Tensor | None:
        """Adds one frame for each of `environments`, or for all.

        With `may_refuse` it adds none unless all meet the storage's constraint, and returns that.
        """
        values = self.options.fields.packer.unpack(inputs)
        return self._add(_Frames((environments, 1, None), values, {0: priorities}), may_refuse)

    def add_block(self, default: Any = None, may_refuse: bool = False, **block: Any) -> Any:
        """Like `add`, for `[rows, length]` frames.

        The blocks of one sequence must share each sampler's `default` priority, which is then the
        result. So the first is passed -1s, which ask for the current ones.
        """
        if default is None:
            return self._add(self._unpack(**block), may_refuse)
        current = tf.stack([sampler.priorities.default() for sampler in self.samplers])
        default = tf.where(default < 0, tf.bitcast(current, tf.float32), default)
        self._add(self._unpack(**block), False, tf.bitcast(default, tf.uint32))
        return default

    def can_add_block(self, overlap: tf.Tensor, **block: Any) -> tf.Tensor:
        """Whether a block meets the storage's constraint, from its step `overlap` on."""
        frames = self._unpack(**block)
        violations = tf.reshape(self._check(frames).violations, [-1, length := frames.rows[1]])
        return ~tf.reduce_any(violations & (tf.range(length) >= overlap))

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

    def interrupt(self, owed_reset: tf.Tensor, copied: tf.Tensor | None = None) -> None:
        """Follows a restore or a clear, or a copy into the environments that `copied` marks."""
        if self.episodes:
            by_copy = copied is not None
            self.episodes.interrupt(copied if by_copy else True, owed_reset, by_copy)

    def continue_episodes(self) -> None:
        if self.episodes:
            self.episodes.forget_interruption()

    def newest_flags(self) -> tf.Tensor:
        assert self.episodes
        return self.episodes.newest.read()

    def sample(
        self, replica: Any, count: Any, count_masked: bool, index: int, num_steps: Any, fields: Any
    ) -> tuple[tuple[Gathered, Draw], tf.Tensor]:
        """Chooses windows and gathers their frames. Returns both, and the draw's summary."""
        sampler = self.samplers[index]
        sampler.set_num_steps(self.ring, num_steps or 1)
        rows, arguments = count.computed if count else 1, (replica, count, num_steps, count_masked)
        draw = kernels.merged(rows, lambda: sampler.draw(self.ring(), *arguments))
        ring, valid = self.ring(), draw.found
        if num_steps and self.episodes and sampler.window_rule.pads:
            kept = self.episodes.same_episode(ring, draw.slots)
            valid &= tf.reshape(kept, [-1])
            draw = draw._replace(ids=tf.where(kept, draw.ids, -1))
        return (self.gather(ring, draw.slots, valid, fields), draw), draw.summary()

    def gather(self, ring: Ring, slots: tf.Tensor, valid: Any, fields: Any = None) -> Gathered:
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

    def read(self, keys: tf.Tensor, fields: Any = None) -> tuple[Gathered, tf.Tensor]:
        """Returns `fields` of the frames of a vector of keys, and which keys are live."""
        slots, live = (ring := self.ring()).locate(keys)
        return self.gather(ring, slots, live, fields), live

    def all_frames(self, offsets: tf.Tensor) -> tuple[Gathered, tf.Tensor]:
        """Returns each environment's frames, counted from its oldest, and how many all hold."""
        ring = self.ring()
        slots, _ = ring.locate(ring.from_oldest(offsets)[0])
        return self.gather(ring, slots, tf.constant(True)), tf.reduce_min(ring.lengths)

    def priorities(self, keys: tf.Tensor, index: int) -> tf.Tensor:
        slots, live = self.ring().locate(keys)
        bits = self.samplers[index].priorities.read(slots)
        return tf.bitcast(tf.where(live, bits, 0), tf.float32)

    def is_drawable(self, keys: tf.Tensor, index: int) -> tf.Tensor:
        slots, live = (ring := self.ring()).locate(keys)
        return live & self.samplers[index].window_rule.drawable(ring, slots)

    def shares(self, replica: tf.Tensor, keys: tf.Tensor, index: int) -> tuple[tf.Tensor, ...]:
        """Returns each key's share of the mass, and the summary `[1]` if there is any, or `[0]`."""
        slots, live = self.ring().locate(keys)
        mass, total = self.samplers[index].nodes.leaves_and_root(slots)
        return tf.where(live & (mass > 0), mass / total, 0.0), tf.sign(total)[None]

    def can_sample(self, replica: tf.Tensor, num_steps: int, index: int) -> tuple[Any, tf.Tensor]:
        """Its summary is whether it can draw, and the high and low bits of its size, as floats."""
        can_draw = self.samplers[index].can_draw(ring := self.ring(), num_steps)
        summary = tf.cast(can_draw, tf.int32), ring.size & -4096, ring.size & 4095
        return (), tf.cast(tf.stack(summary), tf.float32)

    def num_frames(self) -> tf.Tensor:
        return tf.cast(self.ring().size, tf.int64)

    def counters(self) -> Counters:
        return self.planner.counters()

    def set_alpha(self, alpha: tf.Tensor, index: int) -> None:
        sampler = self.samplers[index]
        stored, valid = sampler.mass_rule.alpha, (alpha >= 0) & tf.math.is_finite(alpha)
        stored.assign(tf.where(valid, tf.abs(alpha), stored.read()))
        sampler.update_masses(self.ring())

    def set_beta(self, beta: tf.Tensor, index: int) -> None:
        stored = self.samplers[index].assigned_beta
        stored.assign(tf.where((beta >= 0) & tf.math.is_finite(beta), beta, stored.read()))

    def unset_beta(self, index: int) -> None:
        self.samplers[index].assigned_beta.assign(-1.0)

    def exponents(self, index: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a sampler's `alpha`, and its assigned `beta` or -1."""
        sampler = self.samplers[index]
        return sampler.mass_rule.alpha.read(), sampler.assigned_beta.read()

    def refit(self, index: int) -> None:
        self.samplers[index].refit(self.ring())

    def clear(self) -> None:
        self.planner.retire_keys()
        self.variables.reset(Lifetime.CLEARED, Lifetime.DERIVED)
        self.interrupt(self.owes_reset())

    def snapshot(self, names: list[str]) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns the counts of adds and of edits, and copies of the named variables."""
        adds, first_key, _ = self.planner.counters()
        copies = {name: self.variables.declared[name].read() for name in names}
        return tf.stack([first_key + tf.reduce_sum(adds), self.edits.read()]), copies

    def derive(self) -> None:
        """Recomputes all that a checkpoint leaves out."""
        self.variables.reset(Lifetime.DERIVED)
        for sampler in self.samplers:
            if fixed := sampler.window_rule.fixed_num_steps:
                sampler.window_rule.set_num_steps(fixed)
            sampler.rebuild(self.ring())

    def _unpack(
        self,
        inputs: PackedInputs,
        priorities: Errors,
        environments: tf.Tensor | None,
        steps: tf.Tensor | None = None,
        known_flags: tf.Tensor | None = None,
        finals: list[tf.Tensor] | None = None,
    ) -> _Frames:
        """Returns the frames of a block, which come as `[rows, length, ...]`.

        Without `steps`, `block_packer` has packed those and the known flags into a last field. With
        `finals`, the fields of the final observations, a boundary frame is put after each end.
        """
        rows, length = next(x for x in tf.nest.flatten(inputs) if x is not None).shape.as_list()[:2]
        inputs, errors, known = ops.map_leaves(_join_axes, (inputs, priorities, known_flags))
        if steps is None:
            *values, word = self.block_packer.unpack(inputs)
            steps = tf.truncatediv(tf.reshape(word, [rows, length])[:, 0], 1 << FLAG_BITS)
            known = word & ((1 << FLAG_BITS) - 1)
        else:
            values = self.options.fields.packer.unpack(inputs)
        if finals is not None and self.episodes:
            ends = tf.reshape(self.episodes.stream.ends(values)[0], [rows, length])
            boundaries = Boundaries(ends, steps)
            by_field = dict(zip(self.options.final_indices, map(_join_axes, finals), strict=True))
            values = [boundaries.insert(x, by_field.get(i)) for i, x in enumerate(values)]
            errors = ops.map_leaves(boundaries.insert, errors)
            known = known if known is None else boundaries.insert(known, known & f.FROM_SOURCE)
            length, steps = 2 * length, boundaries.steps
        return _Frames((environments, length, steps), values, errors, known)

    def _add(self, frames: _Frames, may_refuse: bool, default: Any = None) -> tf.Tensor | None:
        (environments, length, steps), values, errors, known = frames
        checked, fits = self._check(frames) if may_refuse else None, None
        if checked:
            fits = ~tf.reduce_any(checked.violations)
            steps = tf.cast(fits, tf.int32) if steps is None else steps * tf.cast(fits, tf.int32)

        def add_metadata() -> tf.Tensor | None:
            plan = self.planner.plan(environments, length, steps)  # Its own saves launches.
            flags = self.episodes.flags_of_add(plan, values, known) if self.episodes else None
            if self.episodes:
                self.episodes.add(plan, flags)
            for i, sampler in enumerate(self.samplers):
                sampler.add(plan, flags, errors.get(i), None if default is None else default[i])
            self.planner.commit(plan)
            return flags

        plan = self.planner.plan(environments, length, steps)
        can_merge = default is None and all(x.window_rule.can_merge for x in self.samplers)
        flags = kernels.merged(plan.size if can_merge else None, add_metadata)
        checked.add(plan) if checked else self.storage.add(plan, values, flags)
        return fits

    def _check(self, frames: _Frames) -> CheckedFrames:
        assert self.episodes and isinstance(self.storage, Stacks)
        plan = self.planner.plan(*frames.rows)
        flags = self.episodes.flags_of_add(plan, frames.values, frames.known_flags)
        return self.storage.check(plan, frames.values, flags)


def _join_axes(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [x.shape[0] * x.shape[1], *x.shape.as_list()[2:]])
