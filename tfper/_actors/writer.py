"""An actor's end of an `Inbox`. It uses NumPy alone, so it starts no device."""

import copy
import itertools
import os
import secrets
import time
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfper._episodes import resets
from tfper._inputs import FinalObservations, Leaf, Options, checks
from tfper._sending.sender import Sender
from tfper._sending.sink import Chunk, Sink
from tfper._types import Nest, TensorLike


class Queue(Protocol):
    """What tfper needs of a queue. Those of `queue`, `multiprocessing` and Ray all have it."""

    def put(self, item: Any, /) -> None: ...

    def get(self, block: bool = True, timeout: float | None = None) -> Any: ...

    def qsize(self) -> int: ...


class ActorId(NamedTuple):
    """Names an actor. Of two actors, the one that started later has the larger id."""

    first_message_ns: int
    random: int


class Message(NamedTuple):
    """What goes through the queue. The last three fields are those of the actor's `Sink`."""

    layout: list[str]
    actor: ActorId
    serial: int
    """How many messages the actor has sent before."""
    chunk: Chunk
    step_fields: set[str]
    actions: set[int]
    was_float64: list[bool]


def layout_of(options: Options) -> list[str]:
    """Returns what a writer and a buffer must agree on."""
    finals = f"final_observations={options.final_observations}"
    return [*options.fields.describe(), f"autoreset={options.autoreset}", finals]


class QueueSink(Sink):
    """A writer's sink. Each copy of it, by pickle or fork, is another actor."""

    is_remote = True

    def __init__(self, queue: Queue, options: Options, environments: tuple[int, ...]) -> None:
        super().__init__(options)
        self.queue = queue
        self._environments = environments
        self._layout = layout_of(options)
        self._process: int | None = None

    def indices(self, environments: TensorLike | None) -> tuple[int, ...]:
        if environments is not None:
            raise ValueError("A writer has its environments. Pass them to inbox.writer instead.")
        return self._environments

    def receive(self, chunk: Chunk, is_resumable: bool = False) -> None:
        if self._process != os.getpid():
            self._actor = ActorId(time.time_ns(), secrets.randbits(61))
            self._serials = itertools.count()
            self._process = os.getpid()
        chunk = chunk.columns(np.s_[:, : chunk.counts.max()])
        # Two copies of one sender count from the same number, so each actor adds its own.
        chunk = copy.deepcopy(chunk._replace(numbers=chunk.numbers + self._actor.random))
        message = Message(
            layout=self._layout,
            actor=self._actor,
            serial=next(self._serials),
            chunk=chunk,
            step_fields=set(self.step_fields),
            actions=set(self.actions),
            was_float64=self.was_float64,
        )
        self.queue.put(message)

    def count_clears(self) -> int:
        return 0


class Writer:
    """Stands in for a buffer in an actor. `Inbox.writer` makes one, and it can be pickled.

    Pass it to `record` as `replay`, or to `PyObserver`, or call `add_sequence`. Each of those
    blocks while the queue is full.
    """

    def __init__(self, queue: Queue, options: Options, environments: tuple[int, ...]) -> None:
        self._sink = QueueSink(queue, options, environments)
        self._sender = Sender(self, environments=None, steps=1, is_raw=True)
        self._finals = FinalObservations(options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._sink.queue, self._sink.options, self._sender.environments)

    def add_sequence(
        self,
        items: Nest,
        priorities: TensorLike | None = None,
        *,
        environments: TensorLike | None = None,
        final_observations: Nest = None,
    ) -> None:
        """Sends what a buffer's `add_sequence` takes, for the writer's environments or some."""
        options = self._sink.options
        rows = self._rows(environments)
        if options.lockstep and environments is not None:
            raise ValueError("environments needs a buffer that was built with lockstep=False.")
        leaves = options.fields.check(items, [len(rows), None])
        finals = self._finals.check(final_observations, leaves, list(leaves[0].shape[:2]))
        errors = None
        if priorities is not None:
            errors = checks.for_each_frame("priorities", np.asarray(priorities), leaves[0])
        self._send(self._chunk_of(rows, leaves, finals or [], errors))

    def end_episodes(self, environments: TensorLike | None = None) -> None:
        """Sends the steps that wait, and says that the next ones do not follow from them."""
        own = self._sender.environments
        self._sink.end_episodes([own[row] for row in self._rows(environments) if row >= 0])

    def _rows(self, environments: TensorLike | None) -> np.ndarray:
        """Returns the place of each of `environments` among the writer's own. -1 stays -1."""
        own = list(self._sender.environments)
        named = own if environments is None else np.ravel(environments).tolist()
        if not all(type(index) is int for index in named):
            raise TypeError(f"environments must be integers, not {named}. Pass their indices.")
        used = [index for index in named if index != -1]
        if not set(used) <= set(own) or len(set(used)) < len(used):
            raise ValueError(f"environments is {named}, but must be distinct ones among {own}.")
        return np.array([own.index(index) if index >= 0 else -1 for index in named], np.int64)

    def _chunk_of(
        self, rows: np.ndarray, leaves: list[Leaf], finals: list[Leaf], errors: Leaf | None
    ) -> Chunk:
        """Returns a chunk for all of the writer's environments, in which `rows` have frames."""
        length = leaves[0].shape[1]
        chunk = self._sender.new_chunk(length)
        is_used = rows >= 0
        rows = rows[is_used]
        chunk.counts[rows] = length
        if finals:
            chunk.leaves.extend(self._finals.fields.zeros(len(chunk.counts), length))
        for target, values in zip(chunk.leaves, leaves + finals, strict=True):
            target[rows] = np.asarray(values)[is_used]
        if errors is None:
            return chunk
        priorities = np.zeros(chunk.flags.shape)
        priorities[rows] = np.asarray(errors)[is_used]
        return chunk._replace(priorities=priorities)

    def _send(self, chunk: Chunk) -> None:
        """Each frame gets its flags from the step before, which may be the last chunk's last."""
        sender = self._sender
        for_next_frames = resets.flags_after(self._sink.options, chunk.leaves, chunk.flags.shape)
        has_frames = chunk.counts > 0
        with self._sink.lock:
            self._sink.flush(sender.environments)
            flags = np.column_stack([sender.next_flags, for_next_frames])
            chunk.flags[:] = flags[:, :-1]
            sender.next_flags[has_frames] = flags[has_frames, -1]
            sender.chunk = chunk._replace(numbers=sender.chunk.numbers)
            sender.flush()
