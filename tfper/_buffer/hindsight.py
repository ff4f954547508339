"""`relabel`: hindsight experience replay, with the "future" strategy."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfper._buffer.replay import PrioritizedReplay
from tfper._inputs import checks
from tfper._shard.transitions import Transitions, known_n_step
from tfper._xla import ops

_NEEDS_ONE_STEP = (
    "batch must have n_step=1 for relabel, since a longer return cannot be worked out anew. Draw "
    "or train with n_step=1, and leave a DQN's n_step_update at 1."
)


def relabel(
    replay: PrioritizedReplay,
    batch: Transitions,
    keys: Any,
    reward_fn: Callable[[Any, Any], Any],
    probability: Any = 0.8,
    horizon: Any = 50,
    seed: Any = None,
    *,
    terminated_fn: Callable[[Any, Any], Any] | None = None,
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
    fields = replay._options.fields
    paths = [("observation", f"{n}_goal") for n in ("achieved", "desired")]
    goal, achieved = fields.part(paths[0], "relabel's observation['achieved_goal']")
    _, desired = fields.part(paths[1], "relabel's observation['desired_goal']")
    keys = checks.one_for_each("keys", checks.integers("keys", keys), "rows of batch", batch.steps)
    keys = checks.shaped_like(keys, batch.steps)
    if known_n_step(batch) not in (None, 1):  # XLA would drop the check below.
        raise ValueError(_NEEDS_ONE_STEP)
    with checks.require(tf.reduce_all(batch.steps <= 1), _NEEDS_ONE_STEP):
        left = tf.where(tf.equal(batch.steps, 1), replay.steps_left(keys, horizon), 0)
    shape = tf.concat([[2], tf.shape(left)], 0)
    if seed is None:
        draws = tf.random.uniform(shape)
    else:
        draws = tf.random.stateless_uniform(shape, checks.seed_pair(seed), alg="philox")
    is_chosen = (left > 0) & (draws[0] < checks.fraction("probability", probability, tf.float32))
    ahead = 1 + tf.cast(draws[1] * tf.cast(left, tf.float32), tf.int32)
    later = tf.nest.flatten(replay.read(replay.shift(keys, ahead), fields=paths[:1])[0])
    frames = [tf.nest.flatten(frame) for frame in (batch.frame, batch.next_frame)]
    for frame in frames:
        for target, source in zip(desired, achieved, strict=True):
            frame[target] = ops.where_rows(is_chosen, later[source], frame[target])
    goals = [goal.unflatten([x[i] for i in achieved]) for x in (frames[1], later)]
    rewards = checks.reals("The result of reward_fn", reward_fn(*goals), batch.returns.dtype)
    returns = ops.where_rows(is_chosen, tf.reshape(rewards, tf.shape(batch.returns)), batch.returns)
    discounts = batch.discounts
    if terminated_fn:
        ends = tf.reshape(tf.cast(terminated_fn(*goals), tf.bool), tf.shape(discounts))
        discounts = tf.where(is_chosen & ends, tf.zeros_like(discounts), discounts)
    return Transitions(*map(fields.unflatten, frames), returns, discounts, batch.steps)  # type: ignore[call-arg]
