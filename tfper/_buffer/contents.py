"""What a checkpoint holds of a buffer."""

import warnings

import tensorflow as tf

from tfper._buffer import formats
from tfper._buffer.shard import Shard
from tfper._state.checkpoint import Facts, Tensors
from tfper._state.placement import Placement

_TORN = (
    "Another thread added frames while this checkpoint was being saved, so it is inconsistent and "
    "cannot be restored. Pause all writers during a save."
)


class BufferContents:
    """The variables that cannot be derived, as `shard_<replica>_<name>`.

    The small ones are read by one program, so they agree with each other. Copying the frames that
    way would double their memory, so they are read before it, where they lie. The count of frames
    ever added is read first of all: if it has moved since, the frames may not match the rest.
    """

    def __init__(self, placement: Placement[Shard]) -> None:
        self._placement, self._shard = placement, placement.owner
        self._upgrades = [upgrade(self._shard) for upgrade in formats.UPGRADES]
        self.version = len(self._upgrades) + 1
        options = self._shard.options
        self.facts: Facts = {
            "kind": "buffer",
            "number of replicas": placement.count,
            "batch_size": options.batch_size,
            "max_length": options.max_length,
            "data_spec": options.fields.describe(),
            "windows": options.windows,
            "period": options.period,
            "frame_stack": options.frame_stack,
            "prioritization": options.prioritization,
        }

    def save(self) -> Tensors:
        placement, tables = self._placement, self._shard.storage.names
        rest = [name for name in self._shard.variables.saved if name not in tables]
        before = [count for count, _ in placement.run_each(Shard.snapshot, names=[])]
        with tf.control_dependencies(before):
            parts = {name: [part.read_value() for part in placement.parts(name)] for name in tables}
        with tf.control_dependencies(tf.nest.flatten(parts)):
            after, small = zip(*placement.run_each(Shard.snapshot, names=rest), strict=True)
        parts |= {name: [values[name] for values in small] for name in rest}
        parts["adds_during_save"] = [b - a for a, b in zip(before, after, strict=True)]
        if tf.executing_eagerly() and any(parts["adds_during_save"]):
            warnings.warn(_TORN, RuntimeWarning, stacklevel=1)
        return {
            _full_name(replica, name): part
            for name, local in parts.items()
            for replica, part in enumerate(placement.collect(local))
        }

    def upgrade_facts(self, facts: Facts, version: int) -> Facts:
        for upgrade in self._upgrades[version - 1 :]:
            facts = upgrade.facts(facts)
        return facts

    def dtypes(self, version: int) -> dict[str, tf.DType]:
        own, replicas = self._shard_dtypes(version), range(self._placement.count)
        return {_full_name(replica, name): own[name] for replica in replicas for name in own}

    def restore(self, tensors: Tensors, version: int) -> None:
        torn = tf.add_n([t for name, t in tensors.items() if name.endswith("_adds_during_save")])
        if tf.executing_eagerly() and torn != 0:
            raise ValueError(_TORN)
        placement, upgrades = self._placement, self._upgrades[version - 1 :]
        shards = [
            {name: tensors[_full_name(replica, name)] for name in self._shard_dtypes(version)}
            for replica in placement.local_ids()
        ]
        for upgrade in upgrades:
            shards = [upgrade.tensors(shard) for shard in shards]
        with tf.control_dependencies([tf.debugging.Assert(torn == 0, [_TORN])]):
            for name in self._shard.variables.saved:
                for shard, part in zip(shards, placement.parts(name), strict=True):
                    with tf.device(part.device):
                        part.assign(shard[name])
        for upgrade in upgrades:
            upgrade.finish(placement)
        placement.run_each(Shard.derive)

    def _shard_dtypes(self, version: int) -> dict[str, tf.DType]:
        dtypes = {name: cell.dtype for name, cell in self._shard.variables.saved.items()}
        dtypes["adds_during_save"] = tf.int64
        for upgrade in reversed(self._upgrades[version - 1 :]):
            dtypes = upgrade.old_dtypes(dtypes)
        return dtypes


def _full_name(replica: int, name: str) -> str:
    return f"shard_{replica}_{name}"
