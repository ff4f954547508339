"""The way from each checkpoint format to the next. A checkpoint takes every step up to today's."""

import tensorflow as tf

from tfper._buffer.shard import Shard
from tfper._inputs import checks
from tfper._state.checkpoint import Facts, Tensors
from tfper._xla.arrays import Rows
from tfper._xla.programs import Program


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

    def programs(self) -> list[Program]:
        """These run once the variables are assigned, and before the trees are derived."""
        return []


_TORN = (
    "Another thread added frames while this checkpoint was being saved, so it is inconsistent and "
    "cannot be restored. Use an earlier one."
)


class ToFormat2(Upgrade):
    """In format 1 a save could be torn, and a table of over 2^31 words was padded, not divided.

    Its marks could not tell a break, so they are derived again from the frames.
    """

    def facts(self, old: Facts) -> Facts:
        stack = self.shard.options.frame_stack
        if size := old["frame_stack"]:
            fields = self.shard.options.fields
            rank = fields.specs[fields.paths.index(stack.field)].shape.rank if stack else 0
            size = {"size": size, "field": ["observation"], "axis": rank - 1, "padding": "repeat"}
        return {**old, "frame_stack": size, "autoreset": None, "lockstep": True}

    def old_dtypes(self, new: dict[str, tf.DType]) -> dict[str, tf.DType]:
        tables = self.shard.storage.tables
        renamed = {
            "irregular_updates",
            "marks",
            "newest_marks",
            *[piece.name for table in tables for piece in table.pieces],
        }
        old = {name: dtype for name, dtype in new.items() if name not in renamed}
        old |= {table.name: table.dtype for table in tables}
        old |= {"marks": tf.uint16} if self.shard.options.windows != "any" else {}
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
        if self.shard.marks:
            new |= {n: self.shard.variables.cells[n].filled() for n in ("marks", "newest_marks")}
        return new

    def programs(self) -> list[Program]:
        return [_mark_stored_frames] if self.shard.marks else []


def _mark_stored_frames(shard: Shard) -> None:
    """A trajectory's mark depends only on its own fields, and on those of the frame before."""
    ring, marks, always = shard.writer.ring(), shard.marks, tf.constant(True)
    assert marks
    wanted = set(marks.stream.fields)
    tables = [
        t for t in shard.storage.tables if t.name.startswith("frames") and wanted & {*t.specs}
    ]

    def judge(slots: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
        values = {i: value for table in tables for i, value in table.read(slots, always).items()}
        return marks.judge(
            [values.get(i) for i in range(max(wanted) + 1)], lambda _: previous
        ).marks

    def mark(slots: Rows, unused: tf.Tensor) -> tf.Tensor:
        previous = judge(ring.earlier(slots.indices, 1), tf.zeros_like(slots.indices))
        marks.stored.write(slots, tf.cast(judge(slots.indices, previous), tf.uint8))
        return unused

    ring.fold(mark, 0)
    newest = tf.cast(marks.stored.read(ring.newest(tf.range(ring.environments))), tf.uint32)
    marks.newest.assign(tf.where(ring.longest > 0, newest, marks.newest.read()))


UPGRADES: list[type[Upgrade]] = [ToFormat2]
"""The first leads from format 1 to format 2. So today's format is one more than their number."""
