"""`Inbox`: takes in the frames of actors in other processes, and holds the ratio of draws."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from queue import Empty
from typing import NamedTuple

import numpy as np

from tfper._actors.writer import ActorId, Message, Queue, Writer, layout_of
from tfper._buffer.methods import core_of
from tfper._buffer.replay import PrioritizedReplay
from tfper._episodes import flags as f
from tfper._episodes.streams import LAST_STEP
from tfper._inputs import checks
from tfper._sending.receiver import Receiver
from tfper._sending.sink import Chunk
from tfper._types import TensorLike

_SECONDS_IN_TRANSIT = 5
"""`multiprocessing.Queue` counts a chunk before a thread of the actor has begun to send it."""


class _Counts(NamedTuple):
    """The attributes of an `Inbox` that a message changes."""

    inserted: int
    lost: int
    late: int


class Inbox:
    """The learner's end of a queue of frames. It starts no thread, process or server.

    Wherever a chunk does not follow from the last one of its environments, the stream breaks.

    Attributes:
      inserted: The steps that have been stored. Reset steps and last observations do not count.
      sampled: The rows that `wait` has granted.
      late: The chunks that came from an actor after a newer one had taken its place.
      lost: The chunks that are missing before a later one of their actor, or were refused.
    """

    def __init__(
        self,
        replay: PrioritizedReplay,
        queue: Queue,
        samples_per_insert: float | None = None,
        min_frames: int = 0,
    ) -> None:
        """Makes an inbox.

        Args:
          replay: The buffer to add to.
          queue: A bounded `queue.Queue`, one of `multiprocessing`, or `ray.util.queue.Queue`.
          samples_per_insert: The rows that `wait` grants for each step beyond `min_frames`. With
            None there is no limit, and `wait` takes in all that has arrived.
          min_frames: The frames that the buffer must hold before the first draw. What it holds
            already counts. After a restore or a clear, this and the ratio start anew.
        """
        if not isinstance(replay, PrioritizedReplay):
            raise TypeError(f"replay must be a PrioritizedReplay, not {type(replay).__name__}.")
        if not all(hasattr(queue, name) for name in ("put", "get", "qsize")):
            raise TypeError(f"queue must have put, get and qsize, as queue.Queue has: {queue!r}.")
        self._buffer = replay
        self._queue = queue
        self._layout = layout_of(self._sink.options)
        self._min_frames = checks.non_negative("min_frames", min_frames)
        self._ratio = None
        if samples_per_insert is not None:
            self._ratio = checks.non_negative("samples_per_insert", samples_per_insert)
            if not self._ratio:
                raise ValueError("samples_per_insert must be above 0, or None for no limit.")
        self.inserted = 0
        self.sampled = 0
        self.late = 0
        self.lost = 0
        self._serials: dict[ActorId, int] = {}
        """The serial number of each actor's next message."""
        self._newest: dict[int, ActorId] = {}
        """The largest id in each environment, which is that of the actor that started last."""
        self._clears = -1
        """How often the buffer had been cleared or restored, when the ratio last started anew."""
        self._start = math.inf
        """The ratio counts from this value of `inserted`, at which the buffer has `min_frames`."""
        self._granted = 0
        """The rows that `wait` has granted since the ratio started."""

    def writer(self, environments: TensorLike | None = None) -> Writer:
        """Returns a writer for an actor that plays these of the buffer's environments, or all."""
        return Writer(self._queue, self._sink.options, self._sink.indices(environments))

    def wait(
        self, rows: int, timeout: float | None = None, *, num_steps: int | None = None
    ) -> None:
        """Adds chunks until a draw of `rows` is allowed, and counts that draw.

        Args:
          rows: The size of the batch, or of all batches, that you will draw next.
          timeout: The seconds after which it raises `TimeoutError`, or None to wait for ever.
          num_steps: The length of the windows that you will draw, as for `can_sample`.
        """
        rows = checks.positive_int("rows", rows)
        seconds = math.inf if timeout is None else checks.non_negative("timeout", timeout)
        deadline = time.monotonic() + seconds
        # After the deadline it still takes what is in the queue, so that a timeout of 0 works.
        messages = itertools.chain(self._until(deadline), self._queued())
        self._find_start()
        if self._ratio is None:
            for message in self._queued():
                self._take(message)
        while missing := self._missing(rows, num_steps):
            try:
                message = next(messages)
            except StopIteration:
                raise TimeoutError(
                    f"Waited {timeout} s for {missing}. So far {self.inserted} steps were inserted "
                    f"and {self.sampled} rows sampled. See whether the actors are running."
                ) from None
            self._take(message)
        self.sampled += rows
        self._granted += rows

    def drain(self) -> None:
        """Adds all chunks that the actors have sent so far, whatever the ratio."""
        self._find_start()
        for message in self._queued(_SECONDS_IN_TRANSIT):
            self._take(message)

    @property
    def _sink(self) -> Receiver:
        """It is not kept in an attribute, since it cannot be pickled."""
        return core_of(self._buffer).sink

    def _find_start(self) -> None:
        """Works out `_start`, unless a draw has been granted since the last clear or restore."""
        clears = self._sink.count_clears()
        if clears != self._clears:
            self._clears = clears
            self._start = math.inf
            self._granted = 0
        if not self._granted:
            lacking = max(self._min_frames - len(self._buffer), 0)
            self._start = min(self._start, self.inserted + lacking)

    def _missing(self, rows: int, num_steps: int | None) -> str:
        """Says what a draw still needs, if anything."""
        beyond = (self._granted + rows) / self._ratio if self._ratio else 0
        steps = math.ceil(self._start + beyond) - self.inserted
        if steps > 0:
            return f"{steps} more steps, which min_frames and samples_per_insert call for"
        return "" if self._buffer.can_sample(num_steps) else "a window that can be drawn"

    def _until(self, deadline: float) -> Iterator[object]:
        """Yields messages as they come, until the deadline."""
        with contextlib.suppress(Empty):
            while (left := deadline - time.monotonic()) > 0:
                yield self._queue.get(timeout=None if left == math.inf else left)

    def _queued(self, seconds: float = 0) -> Iterator[object]:
        """Yields the messages that the queue counts now. It waits up to `seconds` for each."""
        with contextlib.suppress(Empty):
            for _ in range(self._queue.qsize()):  # With fast actors, it may never be empty.
                yield self._queue.get(block=seconds > 0, timeout=seconds or None)

    def _take(self, message: object) -> None:
        """Checks a message that has left the queue, and adds its chunk."""
        if not isinstance(message, Message):
            raise TypeError(
                f"queue held a {type(message).__name__}, which no writer sent. Use another queue "
                "for your own messages."
            )
        if message.layout != self._layout:
            raise ValueError(
                f"A writer sent {message.layout}, but replay has {self._layout}. Give the actor a "
                "writer of this inbox."
            )
        flags = message.chunk.flags.copy()  # The receiver changes them, and Ray's are read-only.
        message = message._replace(chunk=message.chunk._replace(flags=flags))

        actor = message.actor
        newest = {i: max(self._newest.get(i, actor), actor) for i in message.chunk.environments}
        was_replaced = any(latest != actor for latest in newest.values())
        missed = max(message.serial - self._serials.get(actor, 0), 0)
        counts = _Counts(
            inserted=self.inserted, lost=self.lost + missed, late=self.late + was_replaced
        )
        try:
            self._add(message, newest, counts)
        except KeyboardInterrupt:  # The chunk has left the queue, so this is its only chance.
            self._add(message, newest, counts)
            raise

    def _add(self, message: Message, newest: dict[int, ActorId], counts: _Counts) -> None:
        """Adds a message's chunk. `counts` does not yet include its steps.

        It assigns the counts, and does not add to them, so a second call changes nothing more.
        """
        self._newest |= newest
        self._serials[message.actor] = max(self._serials.get(message.actor, 0), message.serial + 1)
        self.late = counts.late
        self.lost = counts.lost + 1  # The chunk counts as lost until the buffer has taken it.
        self._sink.count_clears()
        self._sink.declare(
            step_fields=message.step_fields,
            actions=message.actions,
            was_float64=message.was_float64,
        )
        self._sink.receive(message.chunk, is_resumable=True)
        self.inserted = counts.inserted + self._count_steps(message.chunk)
        self.lost = counts.lost

    def _count_steps(self, chunk: Chunk) -> int:
        """Counts the frames of a chunk that has been received, less its boundary frames."""
        options = self._sink.options
        is_step = np.arange(chunk.flags.shape[1]) < chunk.counts[:, None]
        is_step &= (chunk.flags & f.BOUNDARY) == 0
        has_step_types = options.follows_episodes and options.stored_autoreset is None
        if has_step_types:
            step_types = chunk.leaves[options.fields.paths.index(("step_type",))]
            is_step &= step_types.reshape(is_step.shape) != LAST_STEP
        return int(np.count_nonzero(is_step))
