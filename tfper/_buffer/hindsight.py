"""`relabel`: hindsight experience replay, with the "future" strategy."""

from collections.abc import Callable

import tensorflow as tf

from tfper._buffer.methods import core_of
from tfper._buffer.replay import PrioritizedReplay
from tfper._inputs import checks
from tfper._shard.transitions import Transitions, known_n_step
from tfper._types import Nest, TensorLike
from tfper._xla import ops

_ACHIEVED = "observation", "achieved_goal"
_DESIRED = "observation", "desired_goal"
_NEEDS_ONE_STEP = (
    "batch must have n_step=1 for relabel, since a longer return cannot be worked out anew. Draw "
    "or train with n_step=1, and leave a DQN's n_step_update at 1."
)


def relabel(
    replay: PrioritizedReplay,
    batch: Transitions,
    keys: TensorLike,
    reward_fn: Callable[[Nest, Nest], TensorLike],
    probability: TensorLike = 0.8,
    horizon: TensorLike = 50,
    seed: TensorLike | None = None,
    *,
    terminated_fn: Callable[[Nest, Nest], TensorLike] | None = None,
) -> Transitions:
    """Returns one-step transitions in which some rows have a goal that was reached later.

    A row with no later frame in its episode stays as it is.

    Args:
      replay: The buffer. Its observations are dicts with `achieved_goal` and `desired_goal`.
      batch: One-step transitions from it.
      keys: Their keys.
      reward_fn: Maps batches of next achieved goals and of new goals to the new returns.
      probability: The chance that a row gets a new `desired_goal`, in both of its frames.
      horizon: The new goal is the `achieved_goal` of one of this many next frames, chosen evenly.
      seed: A pair of integers, as for stateless random ops. None uses `tf.random.uniform`.
      terminated_fn: Takes what `reward_fn` takes, and says which relabelled rows become terminals,
        with a discount of 0. A task that ends at its goal needs it. A terminal stays one.
    """
    fields = core_of(replay).options.fields
    goal, achieved = fields.part(_ACHIEVED, "relabel's observation['achieved_goal']")
    desired = fields.part(_DESIRED, "relabel's observation['desired_goal']").indices
    keys = checks.one_for_each("keys", checks.integers("keys", keys), "rows of batch", batch.steps)
    keys = checks.shaped_like(keys, batch.steps)
    if known_n_step(batch) not in (None, 1):  # XLA would drop the check below.
        raise ValueError(_NEEDS_ONE_STEP)
    with checks.require(tf.reduce_all(batch.steps <= 1), _NEEDS_ONE_STEP):
        left = tf.where(tf.equal(batch.steps, 1), replay.steps_left(keys, horizon), 0)
    is_chosen, ahead = _choose(left, probability, seed)
    later_frame, _ = replay.read(replay.shift(keys, ahead), fields=[_ACHIEVED])

    def achieved_in(frame: Nest) -> list[tf.Tensor]:
        leaves = tf.nest.flatten(frame)
        return [leaves[index] for index in achieved]

    def with_new_goal(frame: Nest) -> Nest:
        leaves = tf.nest.flatten(frame)
        for index, new in zip(desired, achieved_in(later_frame), strict=True):
            leaves[index] = ops.where_rows(is_chosen, new, leaves[index])
        return fields.unflatten(leaves)

    reached = goal.unflatten(achieved_in(batch.next_frame))
    new_goal = goal.unflatten(achieved_in(later_frame))
    rewards = reward_fn(reached, new_goal)
    rewards = checks.reals("The result of reward_fn", rewards, batch.returns.dtype)
    returns = ops.where_rows(is_chosen, tf.reshape(rewards, tf.shape(batch.returns)), batch.returns)
    discounts = batch.discounts
    if terminated_fn:
        ends = tf.reshape(tf.cast(terminated_fn(reached, new_goal), tf.bool), tf.shape(discounts))
        discounts = tf.where(is_chosen & ends, tf.zeros_like(discounts), discounts)
    return Transitions(
        with_new_goal(batch.frame), with_new_goal(batch.next_frame), returns, discounts, batch.steps
    )


def _choose(
    left: tf.Tensor, probability: TensorLike, seed: TensorLike | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns which rows get a new goal, and how many frames ahead it lies: from 1 to `left`."""
    shape = tf.concat([[2], tf.shape(left)], 0)
    if seed is None:
        draws = tf.random.uniform(shape)
    else:
        draws = tf.random.stateless_uniform(shape, checks.seed_pair(seed), alg="philox")
    is_chosen = (left > 0) & (draws[0] < checks.fraction("probability", probability, tf.float32))
    return is_chosen, 1 + tf.cast(draws[1] * tf.cast(left, tf.float32), tf.int32)
