"""Checks what is to be added, and hands it to the shards: a step at once, a sequence in blocks."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._adding.environments import Environments
from tfper._inputs import FinalObservations, Leaf, checks
from tfper._shard.shard import FLAG_BITS, Shard
from tfper._state.placement import Placement
from tfper._xla import Arguments, internals, loops, ops, sessions, sizes

_BLOCK_BYTES, _BLOCK_FRAMES, _SMALL_FRAMES = 2**24, 2**17, 1024
_STEPS_IF_UNKNOWN = 64
_OVERLAP = 2
"""A frame's flags depend on this many frames before it. The pass that checks a sequence stores
nothing, so each of its blocks repeats this many steps of the block before."""


@dataclasses.dataclass
class Sequences:
    """Sequences of frames that are fetched a block at a time, and so need not be in memory."""

    rows: int
    steps: int | np.ndarray | tf.Tensor
    """The length of all sequences, or as an int32 vector that of each."""
    read_block: Callable[[int | tf.Tensor, int], Arguments]
    """Maps (start, length) to a block: `length` steps of every row, from the step `start` on.

    A block has the packed "inputs", the "priorities" by sampler and the "known_flags" or None, each
    `[rows, length, ...]`. What lies past a sequence's end may be anything.
    """
    environments: tf.Tensor | None = None
    least_length: int = 1
    """Blocks are padded to at least this many steps, unless that makes them too large."""


class Adder:
    """Checks each add, and runs it on the local shards."""

    def __init__(self, placement: Placement[Shard]) -> None:
        self._placement, self._options = placement, placement.owner.options
        self._violation_message = placement.owner.storage.violation_message
        self._process, self._packer = os.getpid(), placement.owner.block_packer
        self._memory = functools.lru_cache(maxsize=4)(self._packer.allocate)
        """Small chunks reuse their tensors on a CPU, where an add is over when it returns."""
        self.environments, self.finals = Environments(placement), FinalObservations(self._options)
        frame_bytes = max(self._options.fields.num_bytes, 1)
        self._frames_in_block = min(_BLOCK_BYTES // frame_bytes, _BLOCK_FRAMES)

    def refuse_fork(self) -> None:
        """Raises in a child process, whose adds would be lost without a word."""
        if self._process != os.getpid():
            raise RuntimeError(
                "This process was forked from the one that built the buffer, which would never see "
                "these frames. Send them there through a writer of tfper.Inbox. For a buffer of "
                "this process's own, start it with multiprocessing's spawn method."
            )

    def add_step(self, items: Any, priorities: Any, environments: Any, finals: Any) -> Any:
        self.refuse_fork()
        environments, rows = self.environments.check(environments)
        fields = self._options.fields
        leaves = fields.check(items, [rows])
        if priorities is not None:
            priorities = checks.reals("priorities", priorities)
            like = tf.zeros([rows]) if environments is None else environments
            priorities = checks.one_for_each("priorities", priorities, "environments", like)
        finals = self.finals.check(finals, leaves, [rows])
        # Of several shards, none may add before all have checked.
        if finals is not None or (self._checks_constraint() and self._placement.local_shards > 1):
            step = ops.map_leaves(lambda x: x[:, None], [leaves, priorities, finals])
            return self.add_rows(step[0], environments, step[1], finals=step[2])
        split = {"inputs": fields.packer.pack(leaves, 1), "priorities": priorities}
        if environments is None and not self._violation_message and tf.executing_eagerly():
            self._placement.run_each(Shard.add, split)  # All has been checked.
            return ()
        with self._require_rows(leaves, environments):
            is_named = rows and environments is not None
            padded = self._placement.sizes.padded_size(rows or 0) if is_named else None
            environments, reorder = self.environments.arrange(environments, padded)
            split = {**reorder(split), "environments": environments}
            if not self._checks_constraint():
                return sessions.after(self._placement.run_each(Shard.add, split))
            (added,) = self._placement.run_each(Shard.add, split, may_refuse=True)
            with checks.require(added, self._violation_message):
                return sessions.after([added])

    def add_sequence(self, items: Any, priorities: Any, environments: Any, finals: Any) -> Any:
        self.refuse_fork()
        environments, rows = self.environments.check(environments)
        leaves = self._options.fields.check(items, [rows, None])
        if priorities is not None:
            priorities = checks.for_each_frame("priorities", priorities, leaves[0])
        finals = self.finals.check(finals, leaves, tf.TensorShape(leaves[0].shape)[:2].as_list())
        return self.add_rows(leaves, environments, priorities, finals=finals)

    def add_rows(
        self,
        leaves: Sequence[Leaf],
        environments: tf.Tensor | None,
        priorities: Leaf | None = None,
        finals: list[Leaf] | None = None,
        known_flags: np.ndarray | None = None,
        steps: np.ndarray | None = None,
    ) -> Any:
        """Adds flat fields that have been checked. All but `steps` are `[rows, length, ...]`.

        With `finals`, the flat final observations, boundary frames are inserted. `known_flags` are
        those that the fields do not show. `steps` says how many frames of each row to add.
        """
        packer, leaves = self._options.fields.packer, list(leaves)
        if not tf.executing_eagerly():
            leaves = packer.to_tensors(leaves)
            finals = finals and self.finals.fields.packer.to_tensors(finals)
        length = checks.size_of(leaves[0], 1)
        others = [x for x in [priorities, *(finals or [])] if x is not None]
        with self._require_rows(leaves + others, environments, axes=2):
            padded, least_length = self.environments.padded_shape(environments, length)
            environments, reorder = self.environments.arrange(environments, padded)

            def read_block(start: int | tf.Tensor, length: int) -> Arguments:
                cut = functools.partial(_steps_of, start=start, length=length)
                block: Arguments = {"priorities": {}, "known_flags": None}
                block["inputs"] = packer.pack(list(map(cut, leaves)), 2)
                if priorities is not None:
                    block["priorities"] = {0: checks.reals("priorities", cut(priorities))}
                if known_flags is not None:
                    block["known_flags"] = tf.constant(cut(known_flags))
                if finals is not None:
                    block["finals"] = self.finals.fields.packer.to_tensors(list(map(cut, finals)))
                return reorder(block)

            rows = self.environments.count if environments is None else int(environments.shape[0])
            counts: Any = length if steps is None else steps
            if steps is not None and environments is not None:
                counts = reorder(tf.constant(steps)).numpy()
            sequences = Sequences(rows, counts, read_block, environments, least_length)
            return sessions.after(self.add_blocks(sequences))

    def add_chunk(
        self, environments: Any, steps: np.ndarray, leaves: list[Any], flags: Any, priorities: Any
    ) -> None:
        """Like `add_rows`, for what a `Chunk` holds. Where it can, it passes one tensor."""
        count, length = len(self._options.fields.specs), sizes.round_up(max(steps.tolist()), 1)
        has_finals = leaves[count:] and self.finals.ends(leaves, flags.shape).any()
        fits = length <= flags.shape[1] and len(flags) * length <= self._frames_in_block
        if has_finals or not fits or type(self._placement) is not Placement:
            more: Any = {"finals": leaves[count:] if has_finals else None, "known_flags": flags}
            self.add_rows(leaves[:count], environments, priorities, steps=steps, **more)
            return
        leaves = [*leaves[:count], flags + (steps[:, None] << FLAG_BITS)]
        leaves = leaves if flags.shape[1] == length else [x[:, :length] for x in leaves]
        errors = None if priorities is None else checks.reals("priorities", priorities[:, :length])
        reuses = self._placement.owner.variables.tuning.on_cpu and leaves[-1].size <= _SMALL_FRAMES
        reuses = reuses and tf.config.experimental.get_synchronous_execution()
        added = self._placement.run(
            Shard.add_block,
            inputs=self._packer.pack(leaves, 2, self._memory(leaves[-1].shape) if reuses else None),
            priorities={} if errors is None else {0: errors},
            environments=environments,
            may_refuse=bool(self._violation_message),
        )
        if added is not None and not added:
            raise tf.errors.InvalidArgumentError(None, None, self._violation_message)

    def max_block_length(self, rows: int) -> int:
        """Returns the most steps of `rows` environments that one program adds."""
        return 1 << max(self._frames_in_block // rows, 2 * _OVERLAP).bit_length() - 1

    def add_blocks(self, sequences: Sequences) -> Any:
        """Adds all frames, and returns what a session must run.

        Outside XLA, it first raises if the storage would refuse any of them.
        """
        total: Any = sequences.steps
        if not isinstance(total, int):
            total = checks.static(tf.reduce_max(total) if tf.is_tensor(total) else total.max())
        length, shards = self._block_length(sequences, total), self._placement.local_shards

        def block(start: int | tf.Tensor) -> Arguments:
            if not tf.is_tensor(left := sequences.steps - start):
                steps = tf.constant(np.full(sequences.rows, left, np.int32).clip(0, length))
            else:
                steps = tf.broadcast_to(tf.clip_by_value(left, 0, length), [sequences.rows])
            rows = {"environments": sequences.environments, "steps": steps}
            return sequences.read_block(start, length) | rows

        def check(start: int | tf.Tensor, so_far: tf.Tensor) -> tf.Tensor:
            overlap = tf.minimum(tf.convert_to_tensor(start), _OVERLAP)
            answers = self._placement.run_each(Shard.can_add_block, block(start), overlap=overlap)
            return so_far & tf.reduce_all(answers)

        def add(start: int | tf.Tensor, defaults: tf.Tensor) -> tf.Tensor:
            split = {**block(start), "default": defaults}
            used = self._placement.run_each(Shard.add_block, split)
            return used[0] if shards == 1 else tf.concat(used, 0)

        stride = length if isinstance(total, int) and total <= length else length - _OVERLAP
        storable: contextlib.AbstractContextManager = contextlib.nullcontext()
        if self._checks_constraint():
            fits = loops.for_range(total, stride, check, tf.constant(True))
            storable = checks.require(fits, self._violation_message)
        with storable:
            unset = np.full(shards * len(self._placement.owner.samplers), -1, np.float32)
            return loops.for_range(total, length, add, tf.constant(unset))

    def end_episodes(self, environments: Any) -> Any:
        with self.environments.as_mask(environments) as chosen:
            return sessions.after(self._placement.run_each(Shard.end_episodes, {"chosen": chosen}))

    def owes_reset(self) -> tf.Tensor:
        """Whether the next frame by hand may be a reset step, in a buffer with one shard."""
        return self._placement.run(Shard.owes_reset)

    def interrupt(self, environments: Any, owed_reset: tf.Tensor) -> Any:
        with self.environments.as_mask(environments) as chosen:
            done = self._placement.run(Shard.interrupt, owed_reset=owed_reset, copied=chosen)
            return sessions.after([done])

    def _require_rows(self, leaves: list[Leaf], environments: Any, axes: int = 1) -> Any:
        """Requires distinct environments, and equal sizes where a graph does not know them yet."""
        passed = contextlib.ExitStack()
        passed.enter_context(self.environments.require_distinct(environments))
        outer = (tf.TensorShape(x.shape)[:axes] for x in [*leaves, environments] if x is not None)
        if not tf.executing_eagerly() and not all(shape.is_fully_defined() for shape in outer):
            rows = self.environments.count if environments is None else tf.size(environments)
            shapes = tf.stack([tf.shape(leaf)[:axes] for leaf in leaves])
            alike = tf.reduce_all(tf.equal(shapes, shapes[0])) & tf.equal(shapes[0, 0], rows)
            message = "items, priorities and environments differ in their numbers of rows or steps."
            passed.enter_context(checks.require(alike, message))
        return passed

    def _checks_constraint(self) -> bool:
        """Whether to refuse frames that violate the storage's constraint. XLA could not raise."""
        return bool(self._violation_message) and not internals.under_xla()

    def _block_length(self, sequences: Sequences, total: Any) -> int:
        """Returns the steps in a block. Powers of two keep the number of compilations small."""
        most = self.max_block_length(sequences.rows)
        if not isinstance(total, int):
            return min(_STEPS_IF_UNKNOWN, most)
        if internals.under_xla():
            return min(max(total, 1), most)
        return min(max(sizes.round_up(total, 1), sequences.least_length), most)


def _steps_of(leaf: Leaf, start: int | tf.Tensor, length: int) -> Leaf:
    """Returns `leaf[:, start : start + length]`, padded to that length."""
    if isinstance(leaf, np.ndarray):
        part = leaf[:, start : start + length]
        if part.shape[1] == length:
            return part
        filled = np.zeros((part.shape[0], length, *part.shape[2:]), part.dtype)
        filled[:, : part.shape[1]] = part
        return filled
    if isinstance(start, int) and not start and leaf.shape.as_list()[1] == length:
        return leaf
    part = tf.gather(leaf, tf.minimum(start + tf.range(length), tf.shape(leaf)[1] - 1), axis=1)
    return ops.with_shape(part, [None, length, *leaf.shape.as_list()[2:]])
