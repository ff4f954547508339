"""One device's part of a buffer. Each public method is the body of one XLA program."""

from typing import Any

import tensorflow as tf

from tfper._buffer import stats
from tfper._episodes.marks import BREAK_AHEAD, Marks, Steps, has
from tfper._inputs.options import Options
from tfper._sampling.chooser import Chooser
from tfper._sampling.draws import Draw
from tfper._sampling.sampler import Sampler
from tfper._storage.plain import Plain
from tfper._storage.stacks import Stacks
from tfper._storage.storage import Storage
from tfper._writing.plans import Plan
from tfper._writing.ring import Ring
from tfper._writing.writers import LockstepWriter, UnevenWriter
from tfper._xla import kernels
from tfper._xla.sizes import Count
from tfper._xla.variables import Lifetime, Variables


class Shard:
    """A writer, a storage and a sampler. Its arguments have been checked."""

    def __init__(self, variables: Variables, options: Options) -> None:
        self.variables, self.options = variables, options
        self.kind: object = options, variables.tuning
        self.writer = (LockstepWriter if options.lockstep else UnevenWriter)(variables, options)
        self.storage: Storage = (
            Stacks(variables, options)
            if options.frame_stack
            else Plain(variables, "frames", options.fields.specs, options.capacity)
        )
        self.marks = Marks(variables, options) if options.follows_episodes else None
        self.sampler = Sampler(variables, options, self.marks)
        self.chooser = Chooser(variables, options, self.sampler)

    def add(
        self,
        parcel: dict[str, Any],
        priorities: tf.Tensor | None,
        environments: tf.Tensor | None = None,
    ) -> None:
        values = self.options.fields.parcels.unpack(parcel)
        plan = self.writer.plan_step(environments)
        steps = kernels.merged(
            plan.size if self.sampler.windows.can_merge else None,
            # A plan of its own becomes part of the kernel.
            lambda: self._enter(self.writer.plan_step(environments), values, priorities),
        )
        self.storage.add(plan, values, steps)

    def add_sequence(self, default: tf.Tensor, **chunk: Any) -> tf.Tensor:
        """Adds a chunk. Frames without a priority get `default`, or if that is negative the current
        one. It is returned, for the next chunk."""
        current = tf.bitcast(self.sampler.priorities.default(), tf.float32)
        default = tf.where(default < 0, current, default)
        plan, values, priorities, hints = self._unroll(**chunk)
        steps = self._enter(plan, values, priorities, hints, tf.bitcast(default[0], tf.uint32))
        self.storage.add(plan, values, steps)
        return default

    def can_add(
        self, parcel: dict[str, Any], environments: tf.Tensor | None, **_: Any
    ) -> tf.Tensor:
        """Whether the storage takes a step."""
        plan, values = (
            self.writer.plan_step(environments),
            self.options.fields.parcels.unpack(parcel),
        )
        return ~tf.reduce_any(self.storage.misfits(plan, values, self._follow(plan, values, None)))

    def can_add_sequence(self, trusted: tf.Tensor, **chunk: Any) -> tf.Tensor:
        """Whether it takes a chunk, leaving aside the first `trusted` steps."""
        plan, values, _, hints = self._unroll(**chunk)
        misfits = self.storage.misfits(plan, values, self._follow(plan, values, hints))
        by_lane = tf.reshape(misfits, [int(plan.lanes.shape[0]), -1])
        return ~tf.reduce_any(by_lane & (tf.range(tf.shape(by_lane)[1]) >= trusted))

    def end_episodes(self, chosen: tf.Tensor) -> None:
        self.sampler.end_episodes(self.writer.ring(), chosen)

    def draw(
        self, replica: tf.Tensor, count: Count | None, num_steps: int | None, count_masked: bool
    ) -> tuple[Draw, tf.Tensor]:
        """Returns the windows that `Chooser.choose` picks, and their summary."""
        self.sampler.set_num_steps(self.writer.ring, num_steps or 1)
        slots, draw = kernels.merged(
            1 if count is None else count.computed,
            lambda: self.chooser.choose(
                self.writer.ring(), replica, count, num_steps, count_masked
            ),
        )
        ring, valid = self.writer.ring(), draw.drawn
        if num_steps and (real := self.sampler.windows.real_frames(ring, slots)) is not None:
            valid &= tf.reshape(real, [-1])
            draw = draw._replace(ids=tf.where(real, draw.ids, -1))
        values = self._read(ring, slots, valid)
        return draw._replace(values=values), draw.summary()

    def add_masked_rows(self, rows: tf.Tensor) -> None:
        self.chooser.masked_rows.add(rows)

    def update(self, keys: tf.Tensor, errors: tf.Tensor) -> None:
        kernels.merged(
            keys.shape.num_elements(), lambda: self.sampler.update(self.writer.ring(), keys, errors)
        )
        self.sampler.mass_rule.after_update(self.refit)

    def frames(self, keys: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns the fields of a vector of keys, and which keys are live."""
        ring = self.writer.ring()
        slots, live = ring.locate(keys)
        return self.storage.read(ring, slots, live), live

    def history(self, offsets: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns each environment's frames, counted from its oldest, and how many all hold."""
        ring = self.writer.ring()
        slots, _ = ring.locate(ring.from_oldest(offsets)[0])
        return self._read(ring, slots, tf.constant(True)), tf.reduce_min(ring.lengths)

    def export(self, keys: tf.Tensor, kept: int) -> tuple[dict[str, Any], tf.Tensor]:
        """Returns frames with priorities and the `kept` bits of their marks, and which live."""
        ring = self.writer.ring()
        slots, live = ring.locate(keys)
        part = {
            "values": self._read(ring, slots, tf.constant(True)),
            "priorities": self.priorities(keys),
        }
        if self.marks:
            part["hints"] = self.marks.stored.read(slots, lambda x: tf.cast(x, tf.int32) & kept)
        return part, live

    def broken_off(self) -> tf.Tensor:
        """The environments whose stream breaks after their newest frame."""
        if not self.marks:
            return tf.zeros([self.options.batch_size], tf.bool)
        return has(self.marks.newest.read(), BREAK_AHEAD)

    def priorities(self, keys: tf.Tensor) -> tf.Tensor:
        slots, live = self.writer.ring().locate(keys)
        return tf.bitcast(tf.where(live, self.sampler.priorities.read(slots), 0), tf.float32)

    def can_sample(self, replica: tf.Tensor, num_steps: int) -> tuple[tuple[()], tf.Tensor]:
        """Returns nothing of its own, and as its summary 1 if it has a window to draw."""
        ring = self.writer.ring()
        if num_steps > ring.length:
            return (), tf.zeros([1])
        enough = self.sampler.windows.has_frames(ring, num_steps)
        return (), tf.cast([enough & self.sampler.has_mass(ring, num_steps)], tf.float32)

    def num_frames(self) -> tf.Tensor:
        return tf.cast(self.writer.ring().size, tf.int64)

    def counters(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self.writer.counters()

    def set_alpha(self, alpha: tf.Tensor) -> None:
        cell, valid = self.sampler.mass_rule.alpha, (alpha >= 0) & tf.math.is_finite(alpha)
        cell.assign(tf.where(valid, tf.abs(alpha), cell.read()))
        self.sampler.rebuild(self.writer.ring())

    def refit(self) -> None:
        self.sampler.refit(self.writer.ring())

    def clear(self) -> None:
        self.writer.retire_keys()
        self.variables.reset(Lifetime.CLEARED, Lifetime.DERIVED)

    def snapshot(self, names: list[str]) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns a number that every add raises, and copies of some variables."""
        adds, first_key = self.writer.counters()
        return first_key + tf.reduce_sum(adds), {n: self.variables.cells[n].read() for n in names}

    def derive(self) -> None:
        """Recomputes all that a checkpoint leaves out."""
        self.variables.reset(Lifetime.DERIVED)
        if fixed := self.options.num_steps:
            self.sampler.windows.set_num_steps(fixed)
        self.sampler.rebuild(self.writer.ring())

    def measure(self) -> stats.ReplayStats:
        return stats.measure(
            self.writer.ring(),
            self.sampler,
            masked_rows=self.chooser.masked_rows.read(),
            broken_stacks=self.storage.num_broken(),
            bytes_held=tf.constant(self.variables.num_bytes, tf.int64),
        )

    def _unroll(
        self,
        parcel: dict[str, Any],
        priorities: tf.Tensor | None,
        hints: tf.Tensor | None,
        environments: tf.Tensor | None,
        steps: tf.Tensor,
    ) -> tuple[Plan, list[tf.Tensor], tf.Tensor | None, tf.Tensor | None]:
        """Plans `[rows, room, ...]` frames, and joins those two axes."""
        room = next(int(x.shape[1]) for x in tf.nest.flatten(parcel) if x is not None)
        plan = self.writer.plan_sequence(environments, room, steps)

        def unroll(x: tf.Tensor | None) -> tf.Tensor | None:
            return None if x is None else tf.reshape(x, [plan.size, *x.shape.as_list()[2:]])

        values = self.options.fields.parcels.unpack(tf.nest.map_structure(unroll, parcel))
        return plan, values, unroll(priorities), unroll(hints)

    def _enter(
        self,
        plan: Plan,
        values: list[tf.Tensor],
        priorities: tf.Tensor | None,
        hints: tf.Tensor | None = None,
        default: tf.Tensor | None = None,
    ) -> Steps | None:
        """Does all of an add but store the frames."""
        steps = self._follow(plan, values, hints)
        self.sampler.add(plan, steps, priorities, default)
        self.writer.commit(plan)
        return steps

    def _follow(self, plan: Plan, values: list[tf.Tensor], hints: tf.Tensor | None) -> Steps | None:
        return self.marks.follow(plan, values, hints) if self.marks else None

    def _read(self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor) -> list[tf.Tensor]:
        values = self.storage.read(ring, tf.reshape(slots, [-1]), valid)
        outer = [size or tf.shape(slots)[axis] for axis, size in enumerate(slots.shape)]
        specs = self.options.fields.specs
        return [tf.reshape(v, [*outer, *spec.shape]) for v, spec in zip(values, specs, strict=True)]
