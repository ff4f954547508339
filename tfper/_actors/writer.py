"""An actor's end of an `Inbox`. It uses NumPy alone, so it starts no device."""

import copy
import itertools
import os
import secrets
import time
from typing import Any, NamedTuple

import numpy as np

from tfper._episodes import flags as f
from tfper._inputs import FinalObservations, Options, checks
from tfper._sending.sender import Sender
from tfper._sending.sink import Chunk, Sink


class Message(NamedTuple):
    """What goes through the queue."""

    layout: list[str]
    actor: tuple[int, int]
    """When the actor sent its first message, and a random number."""
    serial: int
    """How many messages it has sent before."""
    chunk: Chunk
    declared: tuple[set[str], set[int], list[bool]]
    """The arguments of `Sink.declare`."""


def layout_of(options: Options) -> list[str]:
    """Returns what a writer and a buffer must agree on."""
    finals = f"final_observations={options.final_observations}"
    return [*options.fields.describe(), f"autoreset={options.autoreset}", finals]


class QueueSink(Sink):
    """A writer's sink. Each copy of it, by pickle or fork, is another actor."""

    is_remote = True

    def __init__(self, queue: Any, options: Options, environments: tuple[int, ...]) -> None:
        super().__init__(options)
        self.queue, self._environments = queue, environments
        self._layout, self._process = layout_of(options), 0

    def indices(self, environments: Any) -> tuple[int, ...]:
        if environments is not None:
            raise ValueError("A writer has its environments. Pass them to inbox.writer instead.")
        return self._environments

    def receive(self, chunk: Chunk, is_resumable: bool = False) -> None:
        if self._process != os.getpid():
            self._actor, self._serials = (time.time_ns(), secrets.randbits(61)), itertools.count()
            self._process = os.getpid()
        chunk = chunk.columns(np.s_[:, : chunk.counts.max()])
        chunk = copy.deepcopy(chunk._replace(numbers=chunk.numbers + self._actor[1]))
        declared = {*self.step_fields}, {*self.actions}, self.was_float64
        self.queue.put(Message(self._layout, self._actor, next(self._serials), chunk, declared))

    def count_resets(self) -> int:
        return 0


class Writer:
    """Stands in for a buffer in an actor. `Inbox.writer` makes one, and it can be pickled.

    Pass it to `record` as `replay`, or to `PyObserver`, or call `add_sequence`. Each of those
    blocks while the queue is full.
    """

    def __init__(self, queue: Any, options: Options, environments: tuple[int, ...]) -> None:
        self._sink = QueueSink(queue, options, environments)
        self._sender, self._finals = Sender(self, None, 1, is_raw=True), FinalObservations(options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._sink.queue, self._sink.options, self._sender.environments)

    def add_sequence(
        self,
        items: Any,
        priorities: Any = None,
        *,
        environments: Any = None,
        final_observations: Any = None,
    ) -> None:
        """Sends what a buffer's `add_sequence` takes, for the writer's environments or some."""
        sender, options, rows = self._sender, self._sink.options, self._rows(environments)
        if options.lockstep and environments is not None:
            raise ValueError("environments needs a buffer that was built with lockstep=False.")
        given = options.fields.check(items, [len(rows), None])
        outer, kept = [*given[0].shape[:2]], rows >= 0
        chunk, rows = sender.new_chunk(outer[1], None), rows[kept]
        if last := self._finals.check(final_observations, given, outer):
            chunk.leaves.extend(self._finals.fields.zeros(*chunk.flags.shape))
        for leaf, values in zip(chunk.leaves, given + (last or []), strict=True):
            leaf[rows] = np.asarray(values)[kept]
        if priorities is not None:
            priorities = checks.for_each_frame("priorities", np.asarray(priorities), given[0])
            chunk = chunk._replace(priorities=(errors := np.zeros(chunk.flags.shape)))
            errors[rows] = np.asarray(priorities)[kept]
        chunk.counts[rows] = outer[1]
        resets = f.BOUNDARY * self._finals.resets_next(chunk.leaves, chunk.flags.shape)
        with self._sink.lock:
            self._sink.flush(sender.environments)
            flags = np.column_stack([sender.next_flags, resets])
            chunk.flags[:], sender.next_flags[rows] = flags[:, :-1], flags[rows, -1]
            sender.chunk = chunk._replace(numbers=sender.chunk.numbers)
            sender.flush()

    def end_episodes(self, environments: Any = None) -> None:
        """Sends the steps that wait, and says that the next ones do not follow from them."""
        own = self._sender.environments
        self._sink.end_episodes([own[row] for row in self._rows(environments) if row >= 0])

    def _rows(self, environments: Any) -> np.ndarray:
        own = [*self._sender.environments]
        named = own if environments is None else np.ravel(environments).tolist()
        if not all(type(index) is int for index in named):
            raise TypeError(f"environments must be integers, not {named}. Pass their indices.")
        if not {*named} <= {*own, -1} or len({*named} - {-1}) != len(named) - named.count(-1):
            raise ValueError(f"environments is {named}, but must be distinct ones among {own}.")
        return np.array([own.index(index) if index >= 0 else -1 for index in named], np.int64)
