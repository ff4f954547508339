"""The health of a buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfper import _install
from tfper._inputs import checks
from tfper._shard.shard import Shard
from tfper._types import TensorLike
from tfper._xla import Rows


class ReplayStats(NamedTuple):
    """Scalar tensors that describe a buffer, for the window length last drawn.

    Attributes:
      frames: The number of stored frames.
      drawable_windows: The number of windows that the rule allows and whose mass is above zero.
      total_mass: The sum of their masses.
      max_priority: The largest stored priority.
      effective_sample_size: `1 / sum(probability ** 2)`. It equals `drawable_windows` when draws
        are uniform, and falls towards 1 when a few windows take them all.
      stale_updates: Updates whose frame was no longer stored, or never had been. Many mean that
        frames are overwritten before their updates arrive.
      nonfinite_updates: Errors and priorities that were NaN or infinite.
      capped_updates: Errors and priorities whose mass had to be capped, at 2^125 / capacity. New
        frames do not inherit those. Any of these or of the last mean that the loss has diverged.
      masked_rows: Rows returned masked because there was nothing to draw.
      broken_stacks: Frames stored under XLA whose observation did not follow `frame_stack`.
      bytes_held: The size of all variables.
    """

    frames: tf.Tensor
    drawable_windows: tf.Tensor
    total_mass: tf.Tensor
    max_priority: tf.Tensor
    effective_sample_size: tf.Tensor
    stale_updates: tf.Tensor
    nonfinite_updates: tf.Tensor
    capped_updates: tf.Tensor
    masked_rows: tf.Tensor
    broken_stacks: tf.Tensor
    bytes_held: tf.Tensor

    def __repr__(self) -> str:
        """Returns a table with a line for each field."""
        return "\n".join(f"{name:22}{_format(value):>13}" for name, value in self._asdict().items())

    def write_summaries(self, step: TensorLike | None = None, prefix: str = "replay") -> None:
        """Writes every field to the default summary writer, for TensorBoard."""
        _install.require("tensorboard", "tensorboard")
        for name, value in self._asdict().items():
            tf.summary.scalar(f"{prefix}/{name}", value, step=step)


def _format(value: tf.Tensor) -> str:
    number = checks.static(value)
    if isinstance(number, float):
        return f"{number:,.1f}" if 100 <= number < 1e9 else f"{number:.4g}"
    return f"{number:,}" if isinstance(number, int) else str(value)


class _Tally(NamedTuple):
    drawable: tf.Tensor
    squared_probabilities: tf.Tensor
    largest_priority: tf.Tensor
    """As uint32 bits."""


def measure(shard: Shard, index: int) -> ReplayStats:
    """Passes over one shard's priorities."""
    ring = shard.ring()
    sampler = shard.samplers[index]
    total = sampler.nodes.root()

    def tally(slots: Rows, so_far: _Tally) -> _Tally:
        leaves = tf.where(slots.used, sampler.nodes.leaves(slots.indices), 0.0)
        squares = tf.where(leaves > 0, tf.square(leaves / total), 0.0)
        priorities = sampler.priorities.read(slots.indices)
        largest = tf.reduce_max(tf.where(ring.holds(slots.indices), priorities, 0))
        return _Tally(
            drawable=so_far.drawable + slots.count(leaves > 0),
            squared_probabilities=so_far.squared_probabilities + tf.reduce_sum(squares),
            largest_priority=tf.maximum(so_far.largest_priority, largest),
        )

    sums = ring.fold(tally, _Tally(0, 0.0, tf.zeros([], tf.uint32)))
    stale, nonfinite, capped = tf.unstack(sampler.priorities.irregular.read())
    return ReplayStats(
        frames=tf.cast(ring.size, tf.int64),
        drawable_windows=tf.cast(sums.drawable, tf.int64),
        total_mass=total,
        max_priority=tf.bitcast(sums.largest_priority, tf.float32),
        effective_sample_size=tf.math.reciprocal_no_nan(sums.squared_probabilities),
        stale_updates=stale,
        nonfinite_updates=nonfinite,
        capped_updates=capped,
        masked_rows=sampler.masked_rows.read(),
        broken_stacks=shard.storage.num_violations(),
        bytes_held=tf.constant(shard.variables.num_bytes, tf.int64),
    )


def merge(shards: Sequence[ReplayStats]) -> ReplayStats:
    """Describes several shards as one buffer, in which each gets an equal share of the draws."""
    if len(shards) == 1:
        return shards[0]
    stacked = ReplayStats(*[tf.stack(values) for values in zip(*shards, strict=True)])
    sizes = stacked.effective_sample_size
    active = tf.reduce_sum(tf.sign(sizes))
    squares = tf.math.reciprocal_no_nan(sizes)
    return ReplayStats(*map(tf.reduce_sum, stacked))._replace(
        max_priority=tf.reduce_max(stacked.max_priority),
        effective_sample_size=tf.math.divide_no_nan(active**2, tf.reduce_sum(squares)),
    )
