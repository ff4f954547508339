"""The way from each checkpoint format to the next. A checkpoint takes every step up to today's."""

import tensorflow as tf

from tfper._buffer.shard import Shard
from tfper._inputs import checks
from tfper._state.checkpoint import Facts, Tensors
from tfper._xla.programs import Program


class Upgrade:
    """One step. Names are those of one shard's tensors, and each method defaults to no change."""

    finish: Program | None = None
    """Runs once the variables are assigned, and before the trees are derived from them."""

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


_TORN = (
    "Another thread added frames while this checkpoint was being saved, so it is inconsistent and "
    "cannot be restored. Use an earlier one."
)


class ToFormat2(Upgrade):
    """In format 1 a save could be torn, and a table of over 2^31 words was padded, not divided."""

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        tables = self.shard.storage.tables
        renamed = {"irregular_updates", *[piece.name for table in tables for piece in table.pieces]}
        old = {name: dtype for name, dtype in new.items() if name not in renamed}
        old |= {table.name: table.dtype for table in tables}
        return old | {"refusals": tf.int64, "adds_during_save": tf.int64}

    def tensors(self, old: Tensors) -> Tensors:
        whole = tf.equal(old["adds_during_save"], 0)
        if tf.executing_eagerly() and not whole:
            raise ValueError(_TORN)
        with checks.require(whole, _TORN):
            new = {name: tf.identity(tensor) for name, tensor in old.items()}
        new["irregular_updates"] = new.pop("refusals")
        for table in self.shard.storage.tables:
            if len(table.pieces) > 1:
                rows = new.pop(table.name)
                new |= {piece.name: piece.cut_from(rows) for piece in table.pieces}
        return new


UPGRADES: list[type[Upgrade]] = [ToFormat2]
"""The first leads from format 1 to format 2. So today's format is one more than their number."""
