"""Turns what environments do into frames, and adds those to a buffer."""

import math
from typing import Any, TypeAlias

import numpy as np

from tfper._episodes import flags as f
from tfper._inputs import Fields, Leaf, final_observations
from tfper._sending.sender import Sender
from tfper._sources.frames import STANDARD_FIELDS
from tfper._types import Nest

Mask: TypeAlias = np.ndarray | bool
"""A bool for each environment, or one for all."""
Info: TypeAlias = dict[str, Any] | list[dict[str, Any]]
"""Gymnasium's `info`. The wrapper `DictInfoToList` makes that of a vector environment a list."""


class Recorder:
    """Holds each environment's latest observation, until a step or a reset makes it a frame.

    `rows` says which environments a call is about. Values have the leading axes `batch_shape`.
    The methods that write frames must run within `sender.run_locked`.
    """

    def __init__(
        self, sender: Sender, chunk: int, batch_shape: list[int], info_names: list[str]
    ) -> None:
        """`info_names` are the fields that come from `info`, with an observation."""
        self.sender = sender
        self._batch_shape = batch_shape
        self._chunk = chunk
        count = len(sender.environments)
        if count != math.prod(batch_shape):
            raise ValueError(
                f"env has {math.prod(batch_shape)} environments, but they would go to {count} of "
                "the buffer's. Pass environments, with an index for each."
            )

        # The observation and the info are known before a step, and the other fields after it.
        fields = sender.sink.options.fields
        others = dict(fields.unflatten(fields.specs))
        self._observation = Fields(others.pop("observation"), "observation")
        infos = {name: others.pop(name) for name in info_names}
        self.info = Fields(infos, "info") if infos else None
        self._others = Fields(others, "step")
        sender.sink.declare(step_fields=others.keys() - STANDARD_FIELDS)
        for earlier in sender.sink.flush(sender.environments):
            earlier.is_taken_over = earlier is not sender

        observed = [*(fields.select(["observation"]) or ()), *(fields.select(info_names) or ())]
        self._latest = [fields.zeros(count)[index] for index in observed]
        """The flat observation and info of each environment, which its next frame will hold."""
        self._indices = observed + [fields.paths.index(path) for path in self._others.paths]
        """The place in a frame of each of `_latest`, and then of each other field."""
        self._rows = np.arange(count)
        self.known: Mask = False
        """The rows whose latest observation is known. Only their next steps can be recorded."""
        self._most_frames = 0
        """No row of the chunk has more frames than this, so that few calls have to count them."""

    def prepare(self) -> None:
        """Comes before each step and reset."""
        if self.sender.is_taken_over:
            raise RuntimeError(
                "A later record has taken over these environments of the buffer. Give each its own "
                "with environments, or call record again to take them back."
            )
        self.flush_if_full()  # It is full only if an interrupt came before the last flush.

    def observe(self, observation: Nest, info: Info, rows: Mask = True) -> None:
        """Keeps the observations that steps led to, or that resets gave."""
        self._keep(rows, self._observation.check(observation, self._batch_shape), info, ())

    def observe_finals(self, finals: Nest, info: Info, rows: np.ndarray) -> None:
        """Keeps `info["final_obs"]`, where a step has both ended an episode and reset."""
        leaves = final_observations.flatten(self._observation, finals, self._batch_shape, rows)
        self._keep(rows, leaves, info, ("final_info",))

    def differs(self, observation: Nest) -> np.ndarray:
        """Whether each of a batch of observations is not the latest one."""
        differs = np.zeros(len(self._rows), bool)
        for own, given in zip(self._latest, self._observation.leaves(observation), strict=False):
            same = np.isclose(own, np.asarray(given, own.dtype), 0, 0, equal_nan=True)
            differs |= ~same.reshape(len(own), -1).all(1)
        return differs

    def add_steps(self, step: dict[str, Nest], rows: Mask = True) -> None:
        """Makes frames of the latest observations, where those are known, and the fields `step`."""
        rows = self.known & rows
        self._append(rows, self._others.check(step, self._batch_shape), self.sender.next_flags)
        at = ... if rows is True else rows
        self.sender.next_flags[at] = 0
        self.sender.owes_boundary[at] = True

    def break_before_next(self, rows: Mask) -> None:
        np.copyto(self.sender.next_flags, f.BREAK, where=rows)

    def end_episodes(self, rows: Mask = True) -> None:
        """Stores the latest observations as the last of their episodes, if steps led to them."""
        stepped = self.sender.owes_boundary & rows
        if np.count_nonzero(stepped):
            self._append(stepped, [0] * len(self._others.paths), f.BOUNDARY)
            self.sender.owes_boundary ^= stepped
        self.break_before_next(rows)

    def end_all(self) -> None:
        """Like `end_episodes`, between two steps. It also flushes."""
        if not self.sender.is_taken_over:
            self.prepare()
            self.sender.run_locked(self.end_episodes)
            self.sender.flush()

    def flush_if_full(self) -> None:
        if self._most_frames < self._chunk:
            return
        with self.sender.sink.lock:
            most = max(self.sender.chunk.counts.tolist())
            if most >= self._chunk:
                self.sender.flush()
                most = 0
            self._most_frames = most

    def _keep(self, rows: Mask, leaves: list[Leaf], info: Info, prefix: tuple[str, ...]) -> None:
        """Makes flat observations the latest of `rows`. `prefix` leads to their part of `info`."""
        at = ... if rows is True else rows
        if rows is not True:
            leaves = [np.asarray(leaf)[rows] for leaf in leaves]
        if self.info:
            chosen = self._rows[at] if self._batch_shape else None
            entries = [_entry(info, (*prefix, *path), chosen) for path in self.info.paths]
            leaves = leaves + self.info.check_leaves(
                entries, [] if chosen is None else chosen.shape
            )
        for latest, leaf in zip(self._latest, leaves, strict=True):
            latest[at] = leaf
        self.known = True if self.known is True or rows is True else self.known | rows

    def _append(self, rows: Mask, others: list[Any], flags: np.ndarray | int) -> None:
        """Writes a frame for every row, which is the fastest, and counts only those of `rows`."""
        chunk = self.sender.chunk
        counts = chunk.counts
        have_one_length = len(counts) == 1 or not self._most_frames
        at = (slice(None), counts.item(0)) if have_one_length else (self._rows, counts)
        for index, values in zip(self._indices, self._latest + others, strict=True):
            chunk.leaves[index][at] = values
        chunk.flags[at] = flags
        self._most_frames += 1
        counts += rows


def _entry(info: Any, path: tuple[str, ...], rows: np.ndarray | None) -> Any:
    """Returns an entry of one environment's `info`, or of a vector's for some rows."""
    if isinstance(info, list) and rows is not None:
        return [_entry(info[row], path, None) for row in rows]
    for key in path:
        given = info.get(f"_{key}") if rows is not None else None
        if key not in info or (given is not None and not given[rows].all()):
            raise ValueError(
                f"info has no {'/'.join(path)} with this observation, but info_spec names it. Wrap "
                "env so that both reset and step return it, or pass it through extra_spec."
            )
        info = info[key]
    if rows is None:
        return info
    values = np.asarray(info)[rows]
    return values.tolist() if values.dtype == object else values
