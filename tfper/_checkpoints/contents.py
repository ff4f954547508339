"""What a checkpoint holds of a buffer."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tfper._checkpoints import compaction, formats
from tfper._inputs import checks
from tfper._sending.receiver import Receiver
from tfper._shard.shard import Shard
from tfper._state.checkpoint import Metadata, Tensors
from tfper._state.placement import Placement
from tfper._xla import Program, loops

Parts = dict[str, list[tf.Tensor]]
"""The values of variables on each of this worker's shards."""

_OF_SAMPLERS = "windows", "period", "prioritization"
_COMPARED = "batch_size", "max_length", *_OF_SAMPLERS, "lockstep", "autoreset", "final_observations"
_DISTURBED = (
    "Another thread added frames while the buffer was being restored on an accelerator, so it has "
    "been left empty. Pause that thread, and restore again."
)


class _Snapshot(NamedTuple):
    parts: Parts
    counts: list[tf.Tensor]
    """One for each shard. It changes with every add or edit."""


class BufferContents:
    """The variables that cannot be derived, as `shard_<replica>_<name>`."""

    def __init__(self, placement: Placement[Shard], sink: Receiver) -> None:
        self._placement = placement
        self._shard = placement.owner
        self._sink = sink
        self._upgrades = [upgrade(self._shard) for upgrade in formats.UPGRADES]
        self.version = len(self._upgrades) + 1
        options = self._shard.options
        self.metadata: Metadata = {
            "kind": "buffer",
            "number of replicas": placement.num_shards,
            **{name: getattr(options, name) for name in _COMPARED},
            "data_spec": options.fields.describe(),
            "frame_stack": options.frame_stack and dataclasses.asdict(options.frame_stack),
            "samplers": {k: {n: getattr(x, n) for n in _OF_SAMPLERS} for k, x in options.samplers},
        }

    def notes(self) -> Metadata:
        return {"step fields": sorted(self._sink.step_fields), "float64": self._sink.was_float64}

    def take_notes(self, saved: Metadata) -> None:
        self._sink.step_fields.update(saved["step fields"])
        self._sink.declare(was_float64=saved.get("float64", ()))

    def save(self) -> Tensors:
        """Returns each shard as it was at one moment, whatever other threads do.

        One program can copy all variables at once, but that doubles the memory. So it is done only
        if an add disturbs a reading in place. That add has had to copy the frames anyway.
        """
        if tf.executing_eagerly():
            self._sink.flush()
        parts, undisturbed = self._read_in_place()
        if not tf.executing_eagerly():
            parts = tf.cond(undisturbed, lambda: parts, self._copy_all)
        elif not undisturbed:
            parts.clear()  # Frees the old frames before the copy is made.
            parts = self._copy_all()
        of_all_shards = {name: self._placement.collect(own) for name, own in parts.items()}
        tensors = {}
        for replica in range(self._placement.num_shards):
            values = {name: each[replica] for name, each in of_all_shards.items()}
            for name, tensor in compaction.compact(self._shard, values).items():
                tensors[_full_name(replica, name)] = tensor
        return tensors

    def upgrade_metadata(self, metadata: Metadata, version: int) -> Metadata:
        for upgrade in self._upgrades[version - 1 :]:
            metadata = upgrade.metadata(metadata)
        return metadata

    def dtypes(self, version: int) -> dict[str, tf.DType]:
        own = self._shard_dtypes(version)
        replicas = range(self._placement.num_shards)
        return {_full_name(replica, name): own[name] for replica in replicas for name in own}

    def restore(self, tensors: Tensors, version: int) -> list[tf.Tensor]:
        """Replaces each shard by one program, so that other threads see the old one or the new.

        An accelerator may lack the memory for two copies of the frames. There the shard is cleared
        first, and its tables are overwritten one by one, before that program assigns the rest.
        """
        placement = self._placement
        upgrades = self._upgrades[version - 1 :]
        names = self._shard_dtypes(version)
        replicas = range(placement.num_shards)
        shards = [{name: tensors[_full_name(i, name)] for name in names} for i in replicas]
        for upgrade in upgrades:
            shards = [upgrade.tensors(shard) for shard in shards]
        local = [compaction.expand(self._shard, shards[i]) for i in placement.local_ids()]
        clears_first = not placement.on_cpu
        effects = []
        with self._sink.clearing():
            if clears_first:
                with _after(placement.run_each(Shard.clear)):
                    effects = [
                        placement.overwrite(part, values.pop(name))
                        for name in self._table_names()
                        for part, values in zip(placement.parts(name), local, strict=True)
                    ]
            with _after(effects):
                then = tuple(program for upgrade in upgrades for program in upgrade.programs())
                each = [{"values": values} for values in local]
                restored = placement.run_each(_assign, each, then=then, must_be_empty=clears_first)
        placement.request_huge_pages()
        with checks.require(tf.reduce_all(restored), _DISTURBED):
            return [tf.identity(done) for done in restored]

    def _table_names(self) -> list[str]:
        return [piece.name for table in self._shard.storage.tables for piece in table.pieces]

    def _read_in_place(self) -> tuple[Parts, tf.Tensor]:
        """Returns the saved variables, and whether no add or edit came while they were read.

        The frames are not copied: their tensors share the memory of the variables.
        """
        tables = self._table_names()
        before = self._copy([]).counts
        with tf.control_dependencies(before):
            parts = {n: [part.read_value() for part in self._placement.parts(n)] for n in tables}
        with tf.control_dependencies(tf.nest.flatten(parts)):
            rest = self._copy([n for n in self._shard.variables.saved if n not in tables])
        return parts | rest.parts, tf.reduce_all(tf.equal(before, rest.counts))

    def _copy_all(self) -> Parts:
        return self._copy(list(self._shard.variables.saved)).parts

    def _copy(self, names: list[str]) -> _Snapshot:
        counts, shards = zip(*self._placement.run_each(Shard.snapshot, names=names), strict=True)
        parts = {name: [shard[name] for shard in shards] for name in names}
        return _Snapshot(parts, list(counts))

    def _shard_dtypes(self, version: int) -> dict[str, tf.DType]:
        dtypes = compaction.dtypes(self._shard)
        for upgrade in reversed(self._upgrades[version - 1 :]):
            dtypes = upgrade.old_dtypes(dtypes)
        return dtypes


def _assign(
    shard: Shard, values: Tensors, then: tuple[Program, ...], must_be_empty: bool
) -> tf.Tensor:
    """Assigns saved variables, runs `then`, and derives the rest. Returns whether that worked.

    If the shard must be empty and is not, an add has spoilt its tables, and it is left empty.
    """
    worked = tf.equal(shard.ring().size, 0) if must_be_empty else tf.constant(True)
    given_out = shard.planner.next_keys()
    owed_reset = shard.owes_reset()
    betas = {sampler.assigned_beta.name for sampler in shard.samplers}
    for name, value in values.items():
        variable = shard.variables.declared[name]
        if name in betas:  # If the checkpoint has no assigned beta, the buffer keeps its own.
            value = tf.where(value < 0, variable.read(), value)
        variable.assign(value)
    shard.planner.skip_past(given_out)
    for program in (*then, Shard.derive):
        program(shard)
    shard.mark_restored(owed_reset)
    if must_be_empty:
        loops.repeat_while(lambda: ~worked & (shard.ring().size > 0), shard.clear)
    return worked


def _after(effects: list[Any]) -> contextlib.AbstractContextManager:
    return tf.control_dependencies([effect for effect in effects if effect is not None])


def _full_name(replica: int, name: str) -> str:
    return f"shard_{replica}_{name}"
