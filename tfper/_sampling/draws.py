"""What a draw returns, and how it gets its weights."""

import enum
from typing import NamedTuple

import tensorflow as tf

from tfper._inputs import Options
from tfper._math import weights
from tfper._sampling import masses


class SampleInfo(NamedTuple):
    """Describes the rows of a batch.

    Attributes:
      ids: int64, one per frame: how many frames its environment added before it, since the last
        `clear`. It is -1 for padding and in a masked row.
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

    NONE, EMPTY, TOO_FEW, RULED_OUT, ALL_ZERO = range(5)


def explain(cause: int, num_steps: int, options: Options) -> str:
    """Returns the error message of a draw that found nothing."""
    if num_steps > options.max_length and options.windows != "transitions":
        return f"num_steps > max_length ({num_steps} > {options.max_length}). Raise max_length."
    reasons: dict[int, str] = {
        Cause.EMPTY: "The buffer is empty. Add frames first",
        Cause.TOO_FEW: f"The buffer has too few frames for num_steps={num_steps}. Add more",
        Cause.RULED_OUT: f"Every window of num_steps={num_steps} is ruled out by `windows` or "
        "`period`. Add more frames",
        Cause.ALL_ZERO: "Every priority is zero. Use an epsilon above 0",
    }
    if options.windows == "transitions":
        reasons[Cause.RULED_OUT] = "No stored step is a terminal or has its next frame. Add more"
    return f"{reasons[cause]}, or guard the draw with can_sample." if cause else ""


class Draw(NamedTuple):
    """The windows that one shard's sampler has chosen. Their weights depend on all shards."""

    slots: tf.Tensor
    """The slot of every frame in every window."""
    ids: tf.Tensor
    keys: tf.Tensor
    cause: tf.Tensor
    """Why the shard found nothing to draw, or `Cause.NONE`."""
    shares: tf.Tensor
    """Each row's share of its shard's mass."""
    log_shares: tf.Tensor
    least_log_share: tf.Tensor
    """The log share of the window whose weight is to be 1, as far as this shard knows."""
    num_drawable: tf.Tensor
    assigned_beta: tf.Tensor
    """The exponent that replaces the one given to `weigh`, unless it is negative."""

    @property
    def found(self) -> tf.Tensor:
        """Whether the shard found windows to draw. If not, its rows are masked."""
        return tf.equal(self.cause, Cause.NONE)

    def summary(self) -> tf.Tensor:
        """Returns the three numbers that `weigh` needs of each shard, or zeros if it is masked."""
        return tf.where(self.found, tf.stack([1.0, self.least_log_share, self.num_drawable]), 0.0)

    def weigh(
        self, summaries: tf.Tensor, beta: tf.Tensor | float, undivided: bool
    ) -> tuple[SampleInfo, tf.Tensor]:
        """Returns the rows' info, and the `Cause` to raise, which is NONE if any shard could draw.

        `summaries` has a row for each shard. `undivided` weights are not divided by the largest.
        """
        found, least_log_shares, num_drawable = tf.unstack(summaries, axis=1)
        num_drawing = tf.reduce_sum(found)
        if undivided:  # Weight 1 goes to a window with the probability 1 / N.
            reference = tf.math.log(num_drawing / tf.reduce_sum(num_drawable))
        else:  # A masked shard reports a log share of 0. None is larger, so the minimum stays.
            reference = tf.minimum(tf.reduce_min(least_log_shares), self.log_shares)
        beta = tf.where(self.assigned_beta < 0, beta, self.assigned_beta)
        weight = weights.relative_weights(self.log_shares, reference, beta)
        probabilities = tf.clip_by_value(self.shares / num_drawing, masses.SMALLEST, 1.0)
        probabilities, weight = (tf.where(self.found, x, 0.0) for x in (probabilities, weight))
        info = SampleInfo(self.ids, probabilities, weight, self.keys)
        return info, tf.where(num_drawing > 0, Cause.NONE, self.cause)
