"""Checks what is to be added, and hands it to the shards: a step at once, a sequence in chunks."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._buffer.shard import Shard
from tfper._inputs import checks
from tfper._inputs.fields import Leaf
from tfper._state.placement import Arguments, Placement
from tfper._writing import writers
from tfper._xla import loops, ops, sessions

_CHUNK_BYTES, _CHUNK_FRAMES = 2**24, 2**17
_STEPS_IF_UNKNOWN = 64
_PASSED = contextlib.nullcontext()
_OVERLAP = 2
"""Whether a frame starts an episode shows in itself and this many frames before it."""


@dataclasses.dataclass
class Feed:
    """Sequences of frames that are fetched a chunk at a time, and so need not be in memory."""

    rows: int
    steps: int | tf.Tensor
    """The length of all sequences, or as an int32 vector that of each."""
    take: Callable[[int | tf.Tensor, int], Arguments]
    """Maps (start, room) to the `[rows, room, ...]` parcel, priorities and hints from that step on.
    What lies past a sequence's end may be anything."""
    environments: tf.Tensor | None = None


class Adder:
    """The way into a buffer."""

    def __init__(self, placement: Placement[Shard]) -> None:
        self._placement, self._options = placement, placement.owner.options
        self._demand = placement.owner.storage.demand

    @property
    def num_environments(self) -> int:
        """The number of those that a call now reaches."""
        return self._options.batch_size * self._placement.reach

    def add_step(self, items: Any, priorities: Any, environments: Any) -> Any:
        environments, rows = self.check_environments(environments)
        fields = self._options.fields
        leaves = fields.check(items, [rows])
        if priorities is not None:
            priorities = checks.reals("priorities", priorities)
            like = tf.zeros([rows]) if environments is None else environments
            priorities = checks.one_for_each("priorities", priorities, "environments", like)
        split = {"parcel": fields.parcels.pack(leaves, 1), "priorities": priorities}
        if environments is None and not self._demand and tf.executing_eagerly():
            self._placement.run_each(Shard.add, split)  # All has been checked.
            return ()
        with self._require_rows(leaves, environments):
            environments, pick = self._arrange(environments)
            split = {**pick(split), "environments": environments}
            with self._require_storable(lambda: self._placement.run_each(Shard.can_add, split)):
                return sessions.after(self._placement.run_each(Shard.add, split))

    def add_sequence(self, items: Any, priorities: Any, environments: Any) -> Any:
        environments, rows = self.check_environments(environments)
        fields = self._options.fields
        leaves = fields.check(items, [rows, None])
        if not tf.executing_eagerly():
            leaves = fields.parcels.to_tensors(leaves)
        steps = checks.size_of(leaves[0], 1)
        if priorities is not None:
            priorities = checks.for_each_frame("priorities", priorities, leaves[0])
        others = [] if priorities is None else [priorities]
        with self._require_rows(leaves + others, environments, axes=2):
            environments, pick = self._arrange(environments)

            def take(start: int | tf.Tensor, room: int) -> Arguments:
                values = fields.parcels.pack([_steps_of(leaf, start, room) for leaf in leaves], 2)
                given = [checks.reals("priorities", _steps_of(x, start, room)) for x in others]
                return {"parcel": pick(values), "priorities": pick(*given or [None]), "hints": None}

            rows = self.num_environments if environments is None else int(environments.shape[0])
            return sessions.after(self.load(Feed(rows, steps, take, environments)))

    def load(self, feed: Feed) -> Any:
        """Adds all of a feed, or nothing if a frame cannot be stored. Returns a tensor to run."""
        total = (
            feed.steps if isinstance(feed.steps, int) else checks.static(tf.reduce_max(feed.steps))
        )
        room, shards = self._room(feed.rows, total), self._placement.reach

        def chunk(start: int | tf.Tensor) -> Arguments:
            if isinstance(left := feed.steps - start, int):
                steps = tf.constant(np.full(feed.rows, min(left, room), np.int32))
            else:
                steps = tf.broadcast_to(tf.clip_by_value(left, 0, room), [feed.rows])
            return {**feed.take(start, room), "environments": feed.environments, "steps": steps}

        def check(start: int | tf.Tensor, so_far: tf.Tensor) -> tf.Tensor:
            trusted = tf.minimum(tf.convert_to_tensor(start), _OVERLAP)
            answers = self._placement.run_each(
                Shard.can_add_sequence, chunk(start), trusted=trusted
            )
            return so_far & tf.reduce_all(answers)

        def add(start: int | tf.Tensor, defaults: tf.Tensor) -> tf.Tensor:
            split = {**chunk(start), "default": defaults}
            used = self._placement.run_each(Shard.add_sequence, split)
            return used[0] if shards == 1 else tf.concat(used, 0)

        stride = room if isinstance(total, int) and total <= room else room - _OVERLAP
        with self._require_storable(
            lambda: loops.for_range(total, stride, check, tf.constant(True))
        ):
            return loops.for_range(total, room, add, tf.constant(np.full(shards, -1, np.float32)))

    def end_episodes(self, environments: Any) -> Any:
        count = self.num_environments
        if environments is None:
            return self._end_episodes(tf.ones([count], tf.bool))
        indices = checks.vector(checks.integers("environments", environments))
        with checks.require(tf.reduce_all((indices >= -1) & (indices < count)), self._range_rule()):
            return self._end_episodes(writers.first_rows(indices, count) < tf.size(indices))

    def check_environments(self, environments: Any) -> tuple[tf.Tensor | None, int | None]:
        """Returns them as an int64 vector, and the number of rows to expect, if that is known."""
        if environments is None:
            return None, self.num_environments
        if self._options.lockstep:
            raise ValueError(
                "environments needs a buffer that was built with lockstep=False. This one takes "
                "frames for all of its environments at once."
            )
        environments = checks.integers("environments", environments)
        if environments.shape.rank not in (1, None):
            raise ValueError(
                f"environments has shape {environments.shape}, but must be a vector: an index for "
                "each row of items."
            )
        environments = checks.vector(environments)
        return environments, environments.shape.num_elements()

    def require_distinct(self, environments: tf.Tensor) -> contextlib.AbstractContextManager:
        count = self.num_environments
        if tf.executing_eagerly():  # NumPy takes a tenth of the time.
            named = [index for index in environments.numpy().tolist() if index != -1]
            valid = len(named) == len(set(named)) and all(0 <= index < count for index in named)
        else:
            is_first = writers.is_first_in_range(environments, count)
            valid = tf.reduce_all(is_first | tf.equal(environments, -1))
        return checks.require(valid, f"{self._range_rule()} None may be named twice.")

    def _end_episodes(self, chosen: tf.Tensor) -> Any:
        return sessions.after(self._placement.run_each(Shard.end_episodes, {"chosen": chosen}))

    def _range_rule(self) -> str:
        return f"environments must be from 0 to {self.num_environments - 1}, or -1 for one to skip."

    def _require_rows(
        self, leaves: list[Leaf], environments: tf.Tensor | None, axes: int = 1
    ) -> contextlib.AbstractContextManager:
        """Checks what only shows when the graph runs."""
        if environments is None and tf.executing_eagerly():
            return _PASSED
        passed = contextlib.ExitStack()
        if environments is not None:
            passed.enter_context(self.require_distinct(environments))
        if not tf.executing_eagerly() and not all(
            x.shape[:axes].is_fully_defined() for x in map(tf.convert_to_tensor, leaves)
        ):
            rows = self.num_environments if environments is None else tf.size(environments)
            shapes = tf.stack([tf.shape(leaf)[:axes] for leaf in leaves])
            alike = tf.reduce_all(tf.equal(shapes, shapes[0])) & tf.equal(shapes[0, 0], rows)
            message = "items, priorities and environments differ in their numbers of rows or steps."
            passed.enter_context(checks.require(alike, message))
        return passed

    def _require_storable(self, ask: Callable[[], Any]) -> contextlib.AbstractContextManager:
        return checks.require(tf.reduce_all(ask()), self._demand) if self._demand else _PASSED

    def _arrange(self, environments: tf.Tensor | None) -> tuple[Any, Callable[[Any], Any]]:
        """Returns each shard's own indices, of a known and recurring number, and a function that
        brings the rows of a nest into their order."""
        if environments is None:
            return None, lambda rows: rows
        size, count = environments.shape.num_elements(), self.num_environments
        if not size or self._placement.reach > 1:  # A row for every environment.
            order = writers.first_rows(environments, count)
            own = tf.range(count, dtype=tf.int64) % self._options.batch_size
            environments = tf.where(order < tf.size(environments), own, -1)
            environments.set_shape([count])
        elif room := self._placement.sizes.room_for(size):
            order = tf.minimum(tf.range(room), size)
            environments = tf.pad(environments, [[0, room - size]], constant_values=-1)
        else:
            return environments, lambda rows: rows

        def pick(rows: tf.Tensor | None) -> tf.Tensor | None:
            if rows is None:
                return None
            spare = tf.zeros([1, *rows.shape.as_list()[1:]], rows.dtype)
            return tf.gather(tf.concat([rows, spare], 0), order)

        return environments, lambda nest: tf.nest.map_structure(pick, nest)

    def _room(self, rows: int, total: Any) -> int:
        """The steps in a chunk. Powers of two keep the number of compilations logarithmic."""
        frames = min(_CHUNK_BYTES // max(self._options.fields.num_bytes, 1), _CHUNK_FRAMES)
        most = 1 << max(frames // rows, 2 * _OVERLAP).bit_length() - 1
        if not isinstance(total, int):
            return min(_STEPS_IF_UNKNOWN, most)
        if ops.under_xla():
            return min(max(total, 1), most)
        return min(1 << max(total - 1, 0).bit_length(), most)


def _steps_of(leaf: Leaf, start: int | tf.Tensor, room: int) -> Leaf:
    """Returns `leaf[:, start : start + room]`, filled up to that length."""
    if isinstance(leaf, np.ndarray):
        part = leaf[:, start : start + room]
        if part.shape[1] == room:
            return part
        filled = np.zeros((part.shape[0], room, *part.shape[2:]), part.dtype)
        filled[:, : part.shape[1]] = part
        return filled
    if isinstance(start, int) and not start and leaf.shape.as_list()[1] == room:
        return leaf
    part = tf.gather(leaf, tf.minimum(start + tf.range(room), tf.shape(leaf)[1] - 1), axis=1)
    part.set_shape([None, room, *leaf.shape.as_list()[2:]])
    return part
