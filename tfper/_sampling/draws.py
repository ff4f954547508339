"""What a draw returns, and how it gets its weights."""

import enum
from typing import NamedTuple

import tensorflow as tf

from tfper._math import weights
from tfper._sampling import masses


class SampleInfo(NamedTuple):
    """Describes the rows of a batch.

    Attributes:
      ids: int64, one per frame: the number of adds before it since the last `clear`.
      probabilities: float32 `[B]`, the chance with which each window was drawn.
      weights: float32 `[B]` importance weights, 0 for a masked row.
      keys: int64 `[B]`, for `update_priorities`. Never reused, and -1 for a masked row.
    """

    ids: tf.Tensor
    probabilities: tf.Tensor
    weights: tf.Tensor
    keys: tf.Tensor


class Cause(enum.IntEnum):
    """Why a shard had nothing to draw."""

    NONE = 0
    EMPTY = 1
    TOO_FEW = 2
    RULED_OUT = 3
    ALL_ZERO = 4


FAULTS = list(Cause)[1:]


def absent_faults(cause: tf.Tensor) -> list[tf.Tensor]:
    return [tf.not_equal(cause, fault) for fault in FAULTS]


def explain(cause: int, num_steps: int, max_length: int) -> str:
    if num_steps > max_length:
        return f"num_steps > max_length ({num_steps} > {max_length}). Raise max_length."
    reasons: dict[int, str] = {
        Cause.EMPTY: "The buffer is empty. Add frames first",
        Cause.TOO_FEW: f"The buffer has too few frames for num_steps={num_steps}. Add more",
        Cause.RULED_OUT: f"Every window of num_steps={num_steps} is ruled out by `windows` or "
        "`period`. Add more frames",
        Cause.ALL_ZERO: "Every priority is zero. Use an epsilon above 0",
    }
    return f"{reasons[cause]}, or guard the draw with can_sample."


class Draw(NamedTuple):
    """One shard's rows, before they are weighed against those of the other shards."""

    values: list[tf.Tensor]
    ids: tf.Tensor
    keys: tf.Tensor
    cause: tf.Tensor
    shares: tf.Tensor
    """Each row's share of its shard's mass."""
    log_shares: tf.Tensor
    least_log_share: tf.Tensor
    """That of the window whose weight is to be 1, as far as this shard knows."""
    num_windows: tf.Tensor

    @property
    def drawn(self) -> tf.Tensor:
        return tf.equal(self.cause, Cause.NONE)

    def summary(self) -> tf.Tensor:
        """What the other shards need to know. It is all zero for a shard that drew nothing."""
        facts = tf.stack([1.0, self.least_log_share, self.num_windows])
        return tf.where(self.drawn, facts, 0.0)

    def weigh(
        self, summaries: tf.Tensor, beta: tf.Tensor, undivided: bool, for_asserts: bool
    ) -> "Batch":
        """Weighs the rows, given the `[shards, 3]` summaries of all shards."""
        active, least_log_shares, num_windows = tf.unstack(summaries, axis=1)
        num_shards = tf.reduce_sum(active)
        if undivided:  # Weight 1 goes to a window with the probability 1 / N.
            reference = tf.math.log(num_shards / tf.reduce_sum(num_windows))
        else:  # No share is above 1, so an inactive shard's zero does not lower the minimum.
            reference = tf.minimum(tf.reduce_min(least_log_shares), self.log_shares)
        weight = weights.relative_weights(self.log_shares, reference, beta)
        probabilities = tf.clip_by_value(self.shares / num_shards, masses.SMALLEST, 1.0)
        info = SampleInfo(
            self.ids,
            tf.where(self.drawn, probabilities, 0.0),
            tf.where(self.drawn, weight, 0.0),
            self.keys,
        )
        cause = tf.where(num_shards > 0, -self.cause, self.cause)
        return Batch(self.values, info, cause, absent_faults(cause) if for_asserts else [])


class Batch(NamedTuple):
    """One shard's rows, with their weights."""

    values: list[tf.Tensor]
    info: SampleInfo
    cause: tf.Tensor
    """Why they are masked, or 0. It is negated if another shard could draw, which is no error."""
    absent: list[tf.Tensor]
    """`absent_faults(cause)` if a graph's asserts need it, so that it takes no op outside XLA."""
