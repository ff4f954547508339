"""Gathers a source's frames, and sends them as numbered chunks."""

import secrets
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tfper._episodes import flags as f
from tfper._sending.sink import Chunk, Sink
from tfper._xla import sizes


class Sender:
    """Holds the frames that wait. A chunk that it drops leaves a gap in its numbers.

    Within `take`, a source writes frames into `chunk`, with `next_flags`, and raises the counts.
    """

    _hands_on = _is_busy = is_taken_over = False

    def __init__(self, target: Any, environments: Any, steps: int, is_raw: bool = False) -> None:
        """Makes a sender with room for `steps`, and for a boundary frame unless it is raw.

        `target` is a buffer or a writer. A raw source passes frames on as its user gives them.
        """
        self.sink: Sink = target._sink
        self._target, self._is_raw = target, is_raw
        self._mark = np.int32(f.FROM_SOURCE | f.RECORDED * (not is_raw))
        self._is_resumable = steps > 1 and not self.sink.is_remote  # It costs a call per flush.
        self.environments = self.sink.indices(environments)
        self.next_flags = np.zeros(rows := len(self.environments), np.int32)
        self.is_unbroken = np.zeros(rows, bool)
        """A source may set this for a row. It is cleared when that row's stream breaks."""
        self.chunk = self.new_chunk(sizes.round_up(steps + (not is_raw), 1), None)
        self._begin_anew()
        with self.sink.lock:
            self.sink.senders.add(self)

    def __getstate__(self) -> tuple[Any, ...]:
        self.flush()
        sink: Any = self.sink
        state = {name: value for name, value in vars(self).items() if name != "sink"}
        return state, None if sink.is_remote else sink.follows(self.chunk)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """The buffer was copied by a restore, but this source goes on where it was."""
        vars(self).update(state[0], sink=state[0]["_target"]._sink)
        self.sink.senders.add(self)
        if state[1] is not None:
            self._target._sink.expect(self.chunk, state[1])

    def __del__(self) -> None:
        """It may run in the middle of anything, so it leaves the add to the sink's next flush."""
        if hasattr(self, "chunk") and not sys.is_finalizing():
            if self.chunk.counts.any():
                self.sink.left_behind.append(self._marked())
            self.hand_on()

    def new_chunk(self, length: int, numbers: Any) -> Chunk:
        rows, fields = len(self.environments), self.sink.options.fields
        counts, flags = np.zeros(rows, np.int32), np.zeros([rows, length], np.int32)
        return Chunk(self.environments, numbers, counts, fields.zeros(rows, length), flags)

    def take(self, write: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `write(*arguments)`, and keeps any flush from coming in the middle of that."""
        with self.sink.lock:
            self.sink.count_resets()
            try:
                self._is_busy = True  # The lock does not stop a signal's handler.
                return write(*arguments)
            finally:
                self._is_busy = False

    def flush(self) -> None:
        """Sends the frames that wait. After an interrupt they wait on, and after an error not."""
        with self.sink.lock:
            if not self._is_busy:
                self.take(self._send)

    def drop(self) -> None:
        self.is_unbroken[:] = False
        self._move_on()
        self.chunk.numbers[:] += 1

    def break_off(self, rows: Any = True, flags: Any = 0) -> None:
        """Flushes, and makes a break in `rows`. Their next frames get `flags` too."""
        with self.sink.lock:
            np.copyto(self.next_flags, f.BREAK | flags, where=rows)
            self.is_unbroken &= np.logical_not(rows)
            self.flush()
            self.chunk.numbers[:] += rows

    def inherit(self) -> None:
        """Goes on with the streams that other senders have handed on, and will hand on its own."""
        if not self._hands_on:
            with self.sink.lock:
                self.sink.flush(self.environments)
                for row, index in enumerate(self.environments):
                    if found := self.sink.handed_on.pop(index, None):
                        self.chunk.numbers[row], self.next_flags[row] = found
                self._hands_on = True

    def hand_on(self) -> None:
        """An actor may have started over, so through a queue only the flags are handed on."""
        if self._hands_on:
            numbers = self.chunk.numbers + self.chunk.counts + self.sink.is_remote
            states = zip(numbers.tolist(), self.next_flags.tolist(), strict=True)
            self.sink.handed_on.update(zip(self.environments, states, strict=True))
            self._begin_anew()

    def _begin_anew(self) -> None:
        numbers = np.full(len(self.environments), secrets.randbits(61), np.int64)
        self.chunk, self._hands_on = self.chunk._replace(numbers=numbers), False
        self.next_flags[:] = f.UNSURE if self._is_raw else f.BREAK

    def _marked(self) -> Chunk:
        np.bitwise_or(self.chunk.flags, self._mark, self.chunk.flags)
        return self.chunk

    def _send(self) -> None:
        if np.count_nonzero(self.chunk.counts):
            try:
                self.sink.receive(self._marked(), self._is_resumable)
                self._move_on()
            except BaseException as error:
                if isinstance(error, Exception) or not self._is_resumable:
                    self.drop()
                raise

    def _move_on(self) -> None:
        """Empties the chunk by one assignment, which no interrupt can split."""
        environments, numbers, counts, *rest = self.chunk
        self.chunk = Chunk(environments, numbers + counts, counts - counts, *rest)  # type: ignore[arg-type]
