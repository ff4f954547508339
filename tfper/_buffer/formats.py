"""The way from each checkpoint format to the next. A checkpoint takes every step up to today's."""

import tensorflow as tf

from tfper._buffer.shard import Shard
from tfper._state.checkpoint import Facts, Tensors
from tfper._state.placement import Placement


class Upgrade:
    """One step. Names are those of one shard's tensors, and each method defaults to no change."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def facts(self, old: Facts) -> Facts:
        return old

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        """The tensors of the older format, given those of the newer."""
        return new

    def tensors(self, old: Tensors) -> Tensors:
        """Runs before anything is changed, so it may refuse the checkpoint."""
        return old

    def finish(self, placement: Placement[Shard]) -> None:
        """Runs once the variables are assigned, and before the trees are derived from them."""


UPGRADES: list[type[Upgrade]] = []
"""The first leads from format 1 to format 2. So today's format is one more than their number."""
