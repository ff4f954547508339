"""`PyObserver`: feeds a buffer from a Python loop, `PyDriver` or `train.Actor`."""

from collections.abc import Callable

import numpy as np

from tfper._actors.writer import Writer
from tfper._buffer.replay import PrioritizedReplay
from tfper._episodes import resets
from tfper._inputs import FinalObservations, Leaf, checks
from tfper._sending.sender import Sender
from tfper._types import Nest, TensorLike


class PyObserver:
    """Adds NumPy frames to a buffer, whether or not they have a batch axis."""

    def __init__(
        self,
        buffer: PrioritizedReplay | Writer,
        priority_fn: Callable[[Nest], TensorLike | None] | None = None,
        chunk: int = 1,
        environments: TensorLike | None = None,
    ) -> None:
        """Makes an observer. As a context manager, it flushes on leaving the block.

        Args:
          buffer: The buffer to add to, or the writer of an `Inbox`.
          priority_fn: Maps a step, as the caller gives it, to one error per environment, or to None
            for the default priority.
          chunk: The steps to gather, by copying them, before they are added in one call.
          environments: The indices of those that it feeds, in a buffer with `lockstep=False`.
        """
        if not isinstance(buffer, PrioritizedReplay | Writer):
            raise TypeError(
                f"buffer must be a tfper buffer or writer, not {type(buffer).__name__}. An "
                "environment that record has wrapped adds its steps itself."
            )
        self._priority_fn = priority_fn
        self._chunk = checks.positive_int("chunk", chunk)
        self._sender = Sender(buffer, environments, self._chunk, is_raw=True)
        self._options = self._sender.sink.options
        self._rows = len(self._sender.environments)
        self._finals = FinalObservations(self._options)
        if self._options.final_observations:
            rows, room = self._sender.chunk.flags.shape
            self._sender.chunk.leaves.extend(self._finals.fields.zeros(rows, room))

    def __call__(self, trajectory: Nest, final_observations: Nest = None) -> None:
        """Takes a step, and what `add_batch` takes as `final_observations`.

        If an error or an interrupt loses the step, the stream breaks there.
        """
        sender = self._sender
        fields = self._options.fields
        next_flags: np.ndarray | int = resets.flags_after_loss(self._options)
        try:
            sender.inherit()
            leaves = fields.leaves(trajectory)
            lacks_batch_axis = np.ndim(leaves[0]) == fields.specs[0].shape.rank
            if lacks_batch_axis:
                leaves = [np.asarray(leaf)[None] for leaf in leaves]
                if final_observations is not None:
                    final_observations = self._finals.with_batch_axis(final_observations)
            leaves = fields.check_leaves(leaves, [self._rows])
            next_flags = resets.flags_after(self._options, leaves, [self._rows])
            leaves += self._finals.check(final_observations, leaves, [self._rows]) or []
            errors = self._errors_of(trajectory)

            # A chunk has priorities for all of its steps, or for none.
            fits_chunk = (errors is None) == (sender.chunk.priorities is None)
            if not fits_chunk or sender.chunk.counts.item(0) == self._chunk:
                self.flush()
            is_full = sender.run_locked(self._write, leaves, errors, next_flags)
        except BaseException:
            sender.break_off(flags=next_flags)
            raise
        if is_full:
            self.flush()

    def flush(self) -> None:
        """Adds the steps that wait. After an interrupt, those that were not added wait on.

        If the buffer refuses them, they are dropped, and the stream breaks there.
        """
        self._sender.flush()

    def reset(self) -> None:
        """Flushes, and ends the episodes if the buffer has an episode rule."""
        self._sender.sink.end_episodes(self._sender.environments)

    def close(self) -> None:
        """Flushes. A later observer continues the episodes, unless you call `reset` first."""
        self.flush()
        self._sender.run_locked(self._sender.hand_on)

    def __enter__(self) -> "PyObserver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _errors_of(self, trajectory: Nest) -> np.ndarray | None:
        errors = self._priority_fn(trajectory) if self._priority_fn else None
        return None if errors is None else _as_priorities(errors, self._rows)

    def _write(self, leaves: list[Leaf], errors: np.ndarray | None, next_flags: np.ndarray) -> bool:
        """Puts a step with those that wait. Returns whether they fill a chunk."""
        sender = self._sender
        if (errors is None) != (sender.chunk.priorities is None):
            room = None if errors is None else np.zeros(sender.chunk.flags.shape)
            sender.chunk = sender.chunk._replace(priorities=room)
        chunk = sender.chunk
        step = chunk.counts.item(0)
        for gathered, leaf in zip(chunk.leaves, leaves, strict=False):
            gathered[:, step] = leaf
        if chunk.priorities is not None:
            chunk.priorities[:, step] = errors
        chunk.flags[:, step] = sender.next_flags
        sender.next_flags[:] = next_flags
        chunk.counts.fill(step + 1)
        return step + 1 == self._chunk


def _as_priorities(errors: TensorLike, rows: int) -> np.ndarray:
    """Checks what `priority_fn` returned."""
    errors = np.asarray(errors)
    if not np.can_cast(errors.dtype, np.float64, "same_kind"):
        raise TypeError(f"priority_fn must return real numbers or None, not {errors.dtype.name}.")
    if errors.size != rows or errors.shape[:1] not in ((), (rows,)):
        raise ValueError(
            f"priority_fn returned the shape {errors.shape}, but must return one error for each of "
            f"{rows} environments."
        )
    return errors.ravel()
