"""The `repr` of a buffer."""

from collections.abc import Mapping
from typing import NamedTuple

from tfper._shard.shard import Shard
from tfper._state.placement import Placement


class Current(NamedTuple):
    """What a buffer's variables say of it. In a graph, that is not known."""

    frames: int
    alpha: float
    beta: float


def describe(
    kind: str, placement: Placement[Shard], defaults: Mapping[str, object], now: Current | None
) -> str:
    """Returns a buffer's size, fill, memory and fields, and the options that are not `defaults`."""
    options = placement.owner.options
    shards = placement.local_shards
    megabytes = placement.owner.variables.num_bytes * shards / 1e6
    size = f"{options.capacity * shards:,} frames, {megabytes:,.1f} MB"
    if now:
        size = f"{now.frames:,} of {size}"
    if shards > 1:
        size += f", on {shards} replicas"

    shown = [f"batch_size={options.batch_size}", f"max_length={options.max_length}"]
    for name, default in defaults.items():
        if name in ("alpha", "beta"):
            value = getattr(now, name, default)
        elif name == "samplers":
            value = [sampler for sampler, _ in options.samplers] or None
        else:
            value = getattr(options, name)
        if value != default and name not in options.filled_in:
            shown.append(f"{name}={value!r}")
    fields = ", ".join(line.removeprefix(": ") for line in options.fields.describe())
    return f"<{kind}: {size}\n  options: {', '.join(shown)}\n  fields: {fields}>"
