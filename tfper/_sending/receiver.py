"""Adds chunks to a buffer, and keeps the rule for whether a frame follows the last.

A frame continues its environment's stream only if it comes from the same sender as the frame
before, and that sender has lost nothing in between. Among sources, that is so if its number is the
next. Only the device sees all adds by hand, so it tells those from a source's by `FROM_SOURCE`.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._adding.adder import Adder
from tfper._episodes import flags as f
from tfper._inputs import frame_stack
from tfper._sending.sink import Chunk, Sink
from tfper._shard.shard import Shard
from tfper._state.placement import Placement
from tfper._xla import sessions


class Receiver(Sink):
    """A buffer's sink."""

    is_remote = False

    def __init__(self, placement: Placement[Shard], adder: Adder) -> None:
        super().__init__(placement.owner.options)
        self._placement, self._adder, self._resets = placement, adder, 0
        self._next = np.full(adder.environments.count + 1, -1, np.int64)
        """The number that would follow in each environment. The last is for rows to be skipped."""
        self._known: dict[tuple[int, ...], tuple[np.ndarray, tf.Tensor | None]] = {}
        self._first_keys: int | None = None
        """Once a function that clears has been traced, only the variables tell if it has run."""
        self.traced_fields: set[str] = set()
        """The fields that some graph reads from `next_frame`."""

    def indices(self, environments: Any) -> tuple[int, ...]:
        own = self._adder.environments
        named, _ = own.check(None if environments is None else np.atleast_1d(environments))
        with own.require_distinct(named):
            return tuple(range(own.count) if named is None else named.numpy().tolist())

    def declare(self, step_fields: Iterable[str], actions: Any = (), was_float64: Any = ()) -> None:
        if late := sorted(({*step_fields} - self.step_fields) & self.traced_fields):
            raise ValueError(
                f"An episode's last observation will lack {late[0]!r}, but a tf.function has been "
                "traced that would read it from next_frame. Add this source before that function "
                "first runs, or leave the field out of its draw with fields=[...]."
            )
        super().declare(step_fields, actions, was_float64)

    def receive(self, chunk: Chunk, is_resumable: bool = False) -> None:
        with self.lock:
            ahead, gaps = self._next[self._rows(chunk)[0]] - chunk.numbers, np.False_
            if np.count_nonzero(ahead):
                gaps = (ahead < 0) | (ahead > chunk.counts)
                chunk = self._mark_gaps(_without_first(chunk, ahead * ~gaps), gaps)
            try:
                self._add(chunk, is_resumable)
            except tf.errors.InvalidArgumentError:
                if not (self.options.frame_stack and self._add_older_images(chunk, gaps)):
                    raise
                self._add(chunk, is_resumable)

    def break_streams(self, environments: Sequence[int]) -> None:
        if self.options.follows_episodes:
            self._adder.end_episodes(environments)

    def follows(self, chunk: Chunk) -> np.ndarray:
        """Whether each row of a chunk would follow from its environment's newest frame."""
        is_next = self._next[self._rows(chunk)[0]] == chunk.numbers
        return is_next & (self._newest_flags(chunk) & f.FROM_SOURCE > 0)

    def expect(self, chunk: Chunk, follows: np.ndarray) -> None:
        """Has the rows of a chunk follow where `follows` is true, in the copy of a buffer."""
        rows = self._rows(chunk)[0][follows]
        self._next[rows] = chunk.numbers[follows]
        if rows.size:
            with self._adder.environments.as_mask(rows) as chosen:
                self._placement.run_each(Shard.mark_newest, {"chosen": chosen}, flag=f.FROM_SOURCE)

    def count_resets(self) -> int:
        self._adder.refuse_fork()
        if self._first_keys is not None and self._first_keys != self._read_first_keys():
            with self.resetting():
                pass
        return self._resets

    @contextlib.contextmanager
    def resetting(self, is_traced: bool = False) -> Iterator[None]:
        """Goes around a clear or a restore, which runs now or, with `is_traced`, later."""
        with self.lock:
            if not is_traced:
                self._resets += 1
                self.left_behind.clear()
                for sender in self.senders:
                    sender.drop()
            elif self._first_keys is None and not sessions.in_use():
                self._first_keys = self._read_first_keys()
            yield
            if not is_traced and self._first_keys is not None:
                self._first_keys = self._read_first_keys()

    def _rows(self, chunk: Chunk) -> tuple[np.ndarray, tf.Tensor | None]:
        """Returns a chunk's environments as an array, and as the adder takes them."""
        if (found := self._known.get(named := chunk.environments)) is None:
            is_all = named == self.indices(None)
            tensor = None if is_all else tf.constant(self.indices(named), tf.int64)
            found = self._known[named] = np.array(named, np.int64), tensor
        return found

    def _mark_gaps(self, chunk: Chunk, gaps: np.ndarray) -> Chunk:
        """Makes the breaks. A new sender may begin with the reset step that another has left."""
        firsts = chunk.flags[:, 0]
        firsts[gaps] |= f.BREAK
        if self.options.autoreset == "next_step" and (unsure := firsts & f.UNSURE > 0).any():
            newest = self._newest_flags(chunk)
            has_ended = newest & (f.END | f.BREAK_AHEAD | f.RECORDED) == f.END
            firsts[unsure & (has_ended | (newest & (f.RESET_AHEAD | f.INTERRUPTED_END) > 0))] |= (
                f.BOUNDARY
            )
        return chunk

    def _add(self, chunk: Chunk, is_resumable: bool) -> None:
        """Adds a chunk, and notes how far it has come."""
        rows, named = self._rows(chunk)
        expected = self._next[rows]
        before = self._adder.environments.count_adds(rows) if is_resumable else None
        try:
            self._next[rows] = -1
            self._adder.add_chunk(named, *chunk[2:])
            self._next[rows] = np.where(chunk.counts, chunk.numbers + chunk.counts, expected)
        except BaseException:
            if before is not None:
                frames = np.ones_like(chunk.flags)
                if len(chunk.leaves) > len(self.options.fields.specs):  # An end brings two.
                    frames += self._adder.finals.ends(chunk.leaves, frames.shape)
                added = self._adder.environments.count_adds(rows) - before
                added = np.minimum((frames.cumsum(1) <= added[:, None]).sum(1), chunk.counts)
                self._next[rows] = np.where(added, chunk.numbers + added, expected)
            raise

    def _add_older_images(self, chunk: Chunk, gaps: Any) -> bool:
        """Adds boundary frames that lead up to stacks from mid-episode. Returns if any were due."""
        stack, fields = self.options.frame_stack, self.options.fields
        (rows, named), index = self._rows(chunk), fields.paths.index(stack.field)
        lead_in, is_first = frame_stack.lead_in(stack, chunk.leaves[index][:, 0])
        is_due = self._newest_flags(chunk) & (f.FROM_SOURCE | f.BREAK_AHEAD) != f.FROM_SOURCE
        is_due |= gaps | (chunk.flags[:, 0] & f.BREAK > 0)
        is_due &= ~is_first & (chunk.counts > 0) & (self._adder.environments.count_adds(rows) > 0)
        if is_due.any():
            is_due |= self.options.lockstep
            leaves = fields.zeros(*lead_in.shape[:2])
            leaves[index][:] = lead_in
            if self.options.stream is None:  # Zeros would say that an episode begins.
                leaves[fields.paths.index(("step_type",))][:] = 1
            flags = np.full(lead_in.shape[:2], f.BREAK | f.BOUNDARY, np.int32)
            self._adder.add_chunk(named, np.int32(stack.size - 1) * is_due, leaves, flags, None)
            chunk.flags[is_due, 0] |= f.BREAK
        return bool(is_due.any())

    def _newest_flags(self, chunk: Chunk) -> np.ndarray:
        if not self.options.follows_episodes:
            return np.zeros_like(chunk.counts)
        return np.concatenate(self._placement.run_each(Shard.newest_flags))[self._rows(chunk)[0]]

    def _read_first_keys(self) -> int:
        with tf.init_scope():
            return int(self._adder.environments.read("first_key").sum())


def _without_first(chunk: Chunk, counts: np.ndarray) -> Chunk:
    """Returns a chunk less the first frames of its rows, which were added before an interrupt."""
    if not counts.any():
        return chunk
    rows, length = chunk.flags.shape
    later = np.arange(rows)[:, None], (np.arange(length) + counts[:, None]) % length
    rest = chunk.counts - counts.astype(np.int32)
    return chunk.columns(later)._replace(numbers=chunk.numbers + counts, counts=rest)
