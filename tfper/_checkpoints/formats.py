"""The way from each checkpoint format to the next. A checkpoint takes every step up to today's."""

import tensorflow as tf

from tfper._checkpoints.compaction import REST
from tfper._episodes import flags as f
from tfper._inputs import checks
from tfper._sampling.padded import OFF_PERIOD
from tfper._shard.shard import Shard
from tfper._state.checkpoint import Metadata, Tensors
from tfper._xla import Program, Rows


class Upgrade:
    """Turns one format into the next, for one shard. Each method defaults to no change."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def metadata(self, old: Metadata) -> Metadata:
        return old

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        """Returns the types of the older format's tensors, given those of the newer."""
        return new

    def tensors(self, old: Tensors) -> Tensors:
        """Returns the newer format's tensors. Nothing is changed yet, so it may still raise."""
        return old

    def programs(self) -> list[Program]:
        """Returns programs to run after the variables are assigned, before the trees are built."""
        return []


_TORN = (
    "Another thread added frames while this checkpoint was being saved, so it is inconsistent and "
    "cannot be restored. Use an earlier one."
)


class ToFormat2(Upgrade):
    """In format 1 a save could be torn, and a table of over 2^31 words was padded, not divided.

    Its episode flags could not tell a break, so they are derived again from the frames.
    """

    def metadata(self, old: Metadata) -> Metadata:
        """Format 1 knew only the size of a stack. Its other settings were today's defaults."""
        old_stack = old["frame_stack"]
        if old_stack:
            stack = self.shard.options.frame_stack
            fields = self.shard.options.fields
            rank = fields.specs[fields.paths.index(stack.field)].shape.rank if stack else 0
            defaults = {"field": ["observation"], "axis": rank - 1, "padding": "repeat"}
            old_stack = {"size": old_stack, **defaults}
        return {**old, "frame_stack": old_stack, "autoreset": None, "lockstep": True}

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        tables = self.shard.storage.tables
        renamed = {piece.name for table in tables for piece in table.pieces}
        renamed |= {"irregular_updates", "marks", "newest_marks"}
        old = {name: dtype for name, dtype in new.items() if name not in renamed}
        old |= {table.name: table.dtype for table in tables}
        if self.shard.options.windows != "any":
            old["marks"] = tf.uint16
        return old | {"refusals": tf.int64, "adds_during_save": tf.int64}

    def tensors(self, old: Tensors) -> Tensors:
        undisturbed = tf.equal(old["adds_during_save"], 0)
        if tf.executing_eagerly() and not undisturbed:
            raise ValueError(_TORN)
        with checks.require(undisturbed, _TORN):
            new = {name: tf.identity(tensor) for name, tensor in old.items()}
        new["irregular_updates"] = new.pop("refusals")
        for table in self.shard.storage.tables:
            if len(table.pieces) > 1:
                rows = new.pop(table.name)
                new |= {piece.name: piece.cut_from(rows) for piece in table.pieces}
        if self.shard.episodes:
            declared = self.shard.variables.declared
            new |= {name: declared[name].initial_value() for name in ("marks", "newest_marks")}
        return new

    def programs(self) -> list[Program]:
        return [_derive_flags] if self.shard.episodes else []


def _derive_flags(shard: Shard) -> None:
    """A trajectory's flags depend only on its own fields, and on those of the frame before."""
    ring = shard.ring()
    episodes = shard.episodes
    assert episodes

    def derive(slots: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
        values = shard.storage.read(ring, slots, tf.constant(True), episodes.stream.fields)
        return episodes.derive(values, lambda _: previous) & f.STORED

    def write(slots: Rows, unused: tf.Tensor) -> tf.Tensor:
        previous = derive(ring.earlier(slots.indices, 1), tf.zeros_like(slots.indices))
        episodes.stored.write(slots, tf.cast(derive(slots.indices, previous), tf.uint8))
        return unused

    ring.fold(write, 0)
    newest = tf.cast(episodes.stored.read(ring.newest(tf.range(ring.num_environments))), tf.uint32)
    episodes.newest.assign(tf.where(ring.longest > 0, newest, episodes.newest.read()))


class ToFormat3(Upgrade):
    """Format 2 saved every slot, used or not. Its arrays serve as runs that leave no rest.

    It had the bit OFF_PERIOD among the episode flags, where a sampler now keeps it itself. Format 3
    may also mark a priority as inherited, in its top bit, which was always 0 before.
    """

    def metadata(self, old: Metadata) -> Metadata:
        return {**old, "final_observations": False, "samplers": {}}

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        return {n: t for n, t in new.items() if n != "window_bits" and not n.endswith(REST)}

    def tensors(self, old: Tensors) -> Tensors:
        saved = self.shard.variables.saved
        new = old | {name + REST: tf.zeros([0], v.dtype) for name, v in saved.items() if v.rows}
        if "window_bits" in saved:
            new |= {"window_bits": old["marks"] & OFF_PERIOD, "marks": old["marks"] & f.STORED}
        return new


class ToFormat4(Upgrade):
    """Format 3 had no generations of keys, and did not say which fields boundary frames lack."""

    def metadata(self, old: Metadata) -> Metadata:
        return {**old, "step fields": []}

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        return {name: dtype for name, dtype in new.items() if name != "generations"}

    def tensors(self, old: Tensors) -> Tensors:
        return old | {"generations": self.shard.variables.saved["generations"].initial_value()}


class ToFormat5(Upgrade):
    """Format 4 did not hold an assigned `beta`."""

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        added = {sampler.assigned_beta.name for sampler in self.shard.samplers}
        return {name: dtype for name, dtype in new.items() if name not in added}

    def tensors(self, old: Tensors) -> Tensors:
        added = [sampler.assigned_beta for sampler in self.shard.samplers]
        return old | {variable.name: variable.initial_value() for variable in added}


UPGRADES: list[type[Upgrade]] = [ToFormat2, ToFormat3, ToFormat4, ToFormat5]
"""The first leads from format 1 to format 2. So today's format is one more than their number."""
