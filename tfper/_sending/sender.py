"""Gathers a source's frames, and sends them as numbered chunks."""

import secrets
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfper._episodes import flags as f
from tfper._sending.sink import Chunk, Successor, Target, sink_of
from tfper._types import TensorLike
from tfper._xla import sizes

_Result = TypeVar("_Result")


class _Pickled(NamedTuple):
    attributes: dict[str, Any]
    follows: np.ndarray
    """Whether the next frame of each row would have followed from its environment's newest."""


class Sender:
    """Holds the frames that wait. A chunk that it drops leaves a gap in its numbers.

    Within `run_locked`, a source writes frames and flags into `chunk`, and adds to its counts.
    """

    def __init__(
        self, target: Target, environments: TensorLike | None, steps: int, is_raw: bool = False
    ) -> None:
        """Makes a sender with room for `steps`.

        A raw source, such as `PyObserver`, passes frames on as its user gives them. Any other makes
        the boundary frames itself, and gets room for one more frame.
        """
        self.sink = sink_of(target)
        self._target = target
        self._is_raw = is_raw
        self._own_flags = np.int32(f.FROM_SOURCE if is_raw else f.FROM_SOURCE | f.RECORDED)
        self._is_resumable = steps > 1 and not self.sink.is_remote
        """Whether a chunk is sent again after Ctrl-C. For that the receiver reads a variable before
        each add, which would be slow for chunks of one step."""
        self._has_inherited = False
        self._is_busy = False
        self.is_taken_over = False
        """Whether a later `record` writes to the same environments."""

        self.environments = self.sink.indices(environments)
        rows = len(self.environments)
        self.next_flags = np.zeros(rows, np.int32)
        """The episode flags that each row's next frame is to get."""
        self.owes_boundary = np.zeros(rows, bool)
        """Whether each row's newest frame is a step whose next observation is still to be stored.

        `Recorder` sets and reads this. A break clears it, since no frame can follow that step.
        """
        room = sizes.round_up_to_power(steps if is_raw else steps + 1, 2)
        self.chunk = self._empty_chunk(room, numbers=np.zeros(rows, np.int64))
        self._begin_anew()
        with self.sink.lock:
            self.sink.senders.add(self)

    def __getstate__(self) -> _Pickled:
        self.flush()
        attributes = {name: value for name, value in vars(self).items() if name != "sink"}
        return _Pickled(attributes, self.sink.follows(self.chunk))

    def __setstate__(self, state: _Pickled) -> None:
        """Unpickling a buffer breaks its streams, as a restore does. This sender's go on."""
        vars(self).update(state.attributes)
        self.sink = sink_of(self._target)
        self.sink.senders.add(self)
        self.sink.expect(self.chunk, state.follows)

    def __del__(self) -> None:
        """It may run in the middle of anything, so it leaves the add to the sink's next flush."""
        if hasattr(self, "chunk") and not sys.is_finalizing():
            if self.chunk.counts.any():
                self.sink.left_behind.append(self._with_own_flags())
            self.hand_on()

    def new_chunk(self, length: int) -> Chunk:
        """Returns a chunk with room for `length` steps, to take the place of an empty `chunk`."""
        return self._empty_chunk(length, self.chunk.numbers)

    def run_locked(self, write: Callable[..., _Result], *arguments: object) -> _Result:
        """Returns `write(*arguments)`, and keeps any flush from coming in the middle of that."""
        with self.sink.lock:
            self.sink.count_clears()
            try:
                self._is_busy = True  # The lock does not stop a signal's handler.
                return write(*arguments)
            finally:
                self._is_busy = False

    def flush(self) -> None:
        """Sends the frames that wait. An interrupt leaves them waiting, and an error drops them."""
        with self.sink.lock:
            if not self._is_busy:
                self.run_locked(self._send)

    def drop(self) -> None:
        """Forgets the frames that wait. Skipping a number makes every row's stream break."""
        self.owes_boundary[:] = False
        self._move_on()
        self.chunk.numbers[:] += 1

    def break_off(self, rows: np.ndarray | bool = True, flags: np.ndarray | int = 0) -> None:
        """Flushes, and makes a break in `rows`. Their next frames get `flags` too."""
        with self.sink.lock:
            np.copyto(self.next_flags, f.BREAK | flags, where=rows)
            self.owes_boundary &= np.logical_not(rows)
            self.flush()
            self.chunk.numbers[:] += np.where(rows, 1, 0)  # A skipped number makes the break.

    def inherit(self) -> None:
        """Goes on with the streams that earlier senders have handed on, at its first call."""
        if self._has_inherited:
            return
        with self.sink.lock:
            self.sink.flush(self.environments)
            for row, index in enumerate(self.environments):
                if successor := self.sink.handed_on.pop(index, None):
                    self.chunk.numbers[row] = successor.number
                    self.next_flags[row] = successor.flags
            self._has_inherited = True

    def hand_on(self) -> None:
        """Lets the next sender that calls `inherit` go on with these streams."""
        if not self._has_inherited:
            return
        numbers = self.chunk.numbers + self.chunk.counts
        if self.sink.is_remote:  # An actor may have started over, so its streams must break.
            numbers += 1
        successors = map(Successor, numbers.tolist(), self.next_flags.tolist())
        self.sink.handed_on.update(zip(self.environments, successors, strict=True))
        self._begin_anew()

    def _empty_chunk(self, length: int, numbers: np.ndarray) -> Chunk:
        rows = len(self.environments)
        return Chunk(
            environments=self.environments,
            numbers=numbers,
            counts=np.zeros(rows, np.int32),
            leaves=self.sink.options.fields.zeros(rows, length),
            flags=np.zeros([rows, length], np.int32),
        )

    def _begin_anew(self) -> None:
        """Counts on from a random number, as a new sender does."""
        numbers = np.full(len(self.environments), secrets.randbits(61), np.int64)
        self.chunk = self.chunk._replace(numbers=numbers)
        self._has_inherited = False
        self.next_flags[:] = f.UNSURE if self._is_raw else f.BREAK

    def _with_own_flags(self) -> Chunk:
        np.bitwise_or(self.chunk.flags, self._own_flags, out=self.chunk.flags)
        return self.chunk

    def _send(self) -> None:
        if np.count_nonzero(self.chunk.counts):
            try:
                self.sink.receive(self._with_own_flags(), self._is_resumable)
                self._move_on()
            except BaseException as error:
                is_interrupt = not isinstance(error, Exception)
                if not (is_interrupt and self._is_resumable):
                    self.drop()
                raise

    def _move_on(self) -> None:
        """Empties the chunk by one assignment, which no interrupt can split."""
        chunk = self.chunk
        no_frames = np.zeros(len(chunk.counts), np.int32)
        numbers = chunk.numbers + chunk.counts
        self.chunk = Chunk(
            chunk.environments, numbers, no_frames, chunk.leaves, chunk.flags, chunk.priorities
        )
