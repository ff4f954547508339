"""Adds chunks to a buffer, and keeps the rule for whether a frame follows the last.

A frame continues its environment's stream only if it comes from the same sender as the frame
before, and that sender has lost nothing in between. A `Sender` numbers its frames, so the receiver
checks that each has the number which it expects. The user's own calls of `add_batch`, the adds "by
hand", may run in a graph. So the device tells those from a sender's, by the flag `FROM_SOURCE`.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfper._adding.adder import Adder
from tfper._episodes import flags as f
from tfper._episodes.streams import MID_STEP
from tfper._inputs import frame_stack
from tfper._sending.sink import Chunk, Sink
from tfper._shard.shard import Shard
from tfper._state.placement import Placement
from tfper._types import TensorLike
from tfper._xla import Program, sessions


class _Environments(NamedTuple):
    """The environment of each row of a chunk."""

    indices: np.ndarray
    tensor: tf.Tensor | None
    """The same, as the adder takes them. It is None for all environments in their order."""


class Receiver(Sink):
    """A buffer's sink."""

    is_remote = False

    def __init__(self, placement: Placement[Shard], adder: Adder) -> None:
        super().__init__(placement.owner.options)
        self._placement = placement
        self._adder = adder
        self._clears = 0
        self._next = np.full(adder.environments.count + 1, -1, np.int64)
        """The number that is expected next in each environment. A spare one serves the index -1."""
        self._checked: dict[tuple[int, ...], _Environments] = {}
        self._clear_mark: int | None = None
        """What `_read_clear_mark` last gave. It is None until a graph that clears is traced."""
        self.traced_fields: set[str] = set()
        """The fields that some graph reads from `next_frame`."""

    def indices(self, environments: TensorLike | None) -> tuple[int, ...]:
        own = self._adder.environments
        named, _ = own.check(None if environments is None else np.atleast_1d(environments))
        with own.require_distinct(named):
            return tuple(range(own.count) if named is None else named.numpy().tolist())

    def declare(
        self,
        *,
        step_fields: Iterable[str] = (),
        actions: Iterable[int] = (),
        was_float64: Sequence[bool] = (),
    ) -> None:
        new_fields = set(step_fields) - self.step_fields
        if late := sorted(new_fields & self.traced_fields):
            raise ValueError(
                f"An episode's last observation will lack {late[0]!r}, but a tf.function has been "
                "traced that would read it from next_frame. Add this source before that function "
                "first runs, or leave the field out of its draw with fields=[...]."
            )
        super().declare(step_fields=new_fields, actions=actions, was_float64=was_float64)

    def receive(self, chunk: Chunk, is_resumable: bool = False) -> None:
        with self.lock:
            # A row that lags by up to its length comes again, after Ctrl-C in its add. Any other
            # unexpected number is that of a new sender, or of one that has lost frames.
            lag = self._next[self._environments(chunk).indices] - chunk.numbers
            if np.count_nonzero(lag):
                has_gap = (lag < 0) | (lag > chunk.counts)
                chunk = _without_first(chunk, np.where(has_gap, 0, lag))
                self._flag_first_frames(chunk, has_gap)
            try:
                self._add(chunk, is_resumable)
            except tf.errors.InvalidArgumentError:  # A stack did not follow from the one before.
                is_mended = self.options.frame_stack and self._add_older_images(chunk)
                if not is_mended:
                    raise
                self._add(chunk, is_resumable)

    def break_streams(self, environments: Sequence[int]) -> None:
        if self.options.follows_episodes:
            self._adder.end_episodes(environments)

    def follows(self, chunk: Chunk) -> np.ndarray:
        is_next = self._next[self._environments(chunk).indices] == chunk.numbers
        return is_next & _has(self._newest_flags(chunk), f.FROM_SOURCE)

    def expect(self, chunk: Chunk, follows: np.ndarray) -> None:
        indices = self._environments(chunk).indices[follows]
        self._next[indices] = chunk.numbers[follows]
        if indices.size:
            with self._adder.environments.as_mask(indices) as chosen:
                self._placement.run_each(Shard.mark_newest, {"chosen": chosen}, flag=f.FROM_SOURCE)

    def count_clears(self) -> int:
        self._adder.refuse_fork()
        if self._clear_mark is not None and self._clear_mark != self._read_clear_mark():
            with self.lock:
                self._drop_waiting_steps()
                self._clear_mark = self._read_clear_mark()
        return self._clears

    @contextlib.contextmanager
    def clearing(self) -> Iterator[None]:
        """Goes around a clear or a restore that runs at once."""
        with self.lock:
            self._drop_waiting_steps()
            yield
            if self._clear_mark is not None:
                self._clear_mark = self._read_clear_mark()

    def watch_for_clears(self) -> None:
        """Makes `count_clears` ask the device from now on, since a graph may clear at any time."""
        with self.lock:
            if self._clear_mark is None and not sessions.in_use():  # There, nothing can be read.
                self._clear_mark = self._read_clear_mark()

    def _drop_waiting_steps(self) -> None:
        self._clears += 1
        self.left_behind.clear()
        for sender in self.senders:
            sender.drop()

    def _environments(self, chunk: Chunk) -> _Environments:
        named = chunk.environments
        if named not in self._checked:
            is_all = named == self.indices(None)
            tensor = None if is_all else tf.constant(self.indices(named), tf.int64)
            self._checked[named] = _Environments(np.array(named, np.int64), tensor)
        return self._checked[named]

    def _flag_first_frames(self, chunk: Chunk, has_gap: np.ndarray) -> None:
        """Makes the breaks. A new sender may begin with the reset step of another sender's end."""
        first_flags = chunk.flags[:, 0]
        first_flags[has_gap] |= f.BREAK
        is_unsure = _has(first_flags, f.UNSURE)
        has_reset_steps = self.options.autoreset == "next_step" and self.options.follows_episodes
        if has_reset_steps and is_unsure.any():
            is_reset_step = is_unsure & self._of_each_row(chunk, Shard.owes_reset)
            first_flags[is_reset_step] |= f.BOUNDARY

    def _add(self, chunk: Chunk, is_resumable: bool) -> None:
        """Adds a chunk, and notes how far it has come."""
        indices, tensor = self._environments(chunk)
        expected = self._next[indices]
        adds_before = self._adder.environments.count_adds(indices) if is_resumable else None
        try:
            self._next[indices] = -1  # If the add fails, the next chunk comes after a break.
            self._adder.add_chunk(tensor, chunk.counts, chunk.leaves, chunk.flags, chunk.priorities)
            self._next[indices] = np.where(chunk.counts, chunk.numbers + chunk.counts, expected)
        except BaseException:
            if adds_before is not None:
                stored = self._adder.environments.count_adds(indices) - adds_before
                added = self._steps_in(chunk, stored)
                self._next[indices] = np.where(added, chunk.numbers + added, expected)
            raise

    def _steps_in(self, chunk: Chunk, stored: np.ndarray) -> np.ndarray:
        """Returns how many steps of each row have been added, if that many frames were `stored`."""
        frames_of_step = np.ones_like(chunk.flags)
        has_finals = len(chunk.leaves) > len(self.options.fields.specs)
        if has_finals:  # An end brings a boundary frame too.
            frames_of_step += self.options.ends(chunk.leaves, chunk.flags.shape)
        is_added = frames_of_step.cumsum(1) <= stored[:, None]
        return np.minimum(is_added.sum(1), chunk.counts)

    def _add_older_images(self, chunk: Chunk) -> bool:
        """Stores the older images of each row whose first stack is from mid-episode, after a break.

        They go into boundary frames, on which no draw starts. It returns whether any row needed so.
        """
        stack = self.options.frame_stack
        fields = self.options.fields
        indices, tensor = self._environments(chunk)
        stacked_field = fields.paths.index(stack.field)
        first_stacks = chunk.leaves[stacked_field][:, 0]

        newest = self._newest_flags(chunk)
        is_after_break = ~_has(newest, f.FROM_SOURCE) | _has(newest, f.BREAK_AHEAD)
        is_after_break |= _has(chunk.flags[:, 0], f.BREAK)
        is_mid_episode = (chunk.counts > 0) & ~frame_stack.is_first(stack, first_stacks)
        # An environment without frames takes any stack, since all of its images are stored then.
        has_frames = self._adder.environments.count_adds(indices) > 0
        is_due = is_after_break & is_mid_episode & has_frames
        if not is_due.any():
            return False
        if self.options.lockstep:
            is_due[:] = True

        shape = len(indices), stack.size - 1
        leaves = fields.zeros(len(indices), stack.size - 1)
        leaves[stacked_field][:] = frame_stack.lead_in(stack, first_stacks)
        if self.options.stored_autoreset is None:  # Zeros would say that an episode begins.
            leaves[fields.paths.index(("step_type",))][:] = MID_STEP
        flags = np.full(shape, f.BREAK | f.BOUNDARY, np.int32)
        counts = np.where(is_due, stack.size - 1, 0).astype(np.int32)
        self._adder.add_chunk(tensor, counts, leaves, flags, None)
        chunk.flags[is_due, 0] |= f.BREAK
        return True

    def _newest_flags(self, chunk: Chunk) -> np.ndarray:
        if not self.options.follows_episodes:
            return np.zeros_like(chunk.counts)
        return self._of_each_row(chunk, Shard.newest_flags)

    def _of_each_row(self, chunk: Chunk, program: Program) -> np.ndarray:
        """Runs a program that has a result for each environment, and picks those of a chunk."""
        results = np.concatenate(self._placement.run_each(program))
        return results[self._environments(chunk).indices]

    def _read_clear_mark(self) -> int:
        """Returns a number that changes whenever a buffer with frames is cleared."""
        with tf.init_scope():
            return int(self._adder.environments.read("first_key").sum())


def _has(flags: np.ndarray, flag: int) -> np.ndarray:
    return (flags & flag) != 0


def _without_first(chunk: Chunk, counts: np.ndarray) -> Chunk:
    """Returns a chunk less the first frames of its rows, which were added before an interrupt."""
    if not counts.any():
        return chunk
    rows, length = chunk.flags.shape
    later = np.arange(rows)[:, None], (np.arange(length) + counts[:, None]) % length
    rest = chunk.counts - counts.astype(np.int32)
    return chunk.columns(later)._replace(numbers=chunk.numbers + counts, counts=rest)
