"""`PyObserver`: feeds a buffer from `PyDriver` or `train.Actor`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfper._buffer.replay import PrioritizedReplay


class PyObserver:
    """Adds NumPy trajectories to a buffer, whether or not they have a batch axis."""

    def __init__(
        self, buffer: PrioritizedReplay, priority_fn: Callable[[Any], Any] | None = None
    ) -> None:
        """`priority_fn` maps a trajectory, as the driver gives it, to one error per environment."""
        self._buffer, self._priority_fn = buffer, priority_fn

    def __call__(self, trajectory: Any) -> None:
        fields = self._buffer._fields
        leaves = fields.leaves(trajectory)
        priorities = self._priority_fn(trajectory) if self._priority_fn else None
        if np.ndim(leaves[0]) == fields.specs[0].shape.rank:
            trajectory = fields.pack([np.expand_dims(leaf, 0) for leaf in leaves])
            priorities = None if priorities is None else np.reshape(priorities, [-1])
        self._buffer.add_batch(trajectory, priorities)
