"""The n-step return."""

from typing import NamedTuple

import tensorflow as tf

from tfper._xla import ops


class Discounted(NamedTuple):
    """Consecutive steps, taken as one. Their TD target is `returns + discounts * next_value`."""

    returns: tf.Tensor
    discounts: tf.Tensor


def of_steps(rewards: tf.Tensor, discounts: tf.Tensor) -> Discounted:
    """Joins `[steps, B, ...]` rewards and `[steps, B]` discounts into one step for each row.

    A step's discount multiplies all that follows it. For three steps:

        returns   = r0 + d0 * r1 + d0 * d1 * r2
        discounts = d0 * d1 * d2
    """
    like_rewards = (..., *[None] * (rewards.shape.rank - 2))

    def join(earlier: Discounted, later: Discounted) -> Discounted:
        returns = earlier.returns + earlier.discounts[like_rewards] * later.returns
        return Discounted(returns, earlier.discounts * later.discounts)

    return ops.fold_rows(join, Discounted(rewards, discounts))
