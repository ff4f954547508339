"""The two forms of experience that agents train on: windows of frames, and `Transition`s."""

import tensorflow as tf
from tf_agents.trajectories import trajectory

from tfper._agents import private
from tfper._math import returns
from tfper._types import Nest


def is_transition(value: Nest) -> bool:
    """Whether a spec or batch holds whole transitions, as agents judge it."""
    return private.is_transition_like(value)


def as_transition(
    experience: Nest, gamma: tf.Tensor | float | None = None
) -> trajectory.Transition:
    """Turns a window into its steps or, given `gamma`, into one n-step transition."""
    if is_transition(experience):
        return private.as_named_transition(experience)
    if gamma is None:
        return trajectory.to_transition(experience)
    # `to_n_step_transition` has a loop, at which the host would wait for a GPU.
    rewards = tf.transpose(experience.reward[:, :-1])
    discounts = tf.transpose(experience.discount[:, :-1])
    if discounts.shape[0] > 1:  # The agent multiplies by the last gamma itself.
        discounts = tf.concat([gamma * discounts[:-1], discounts[-1:]], 0)
    joined = returns.of_steps(rewards, discounts)
    first = tf.nest.map_structure(lambda x: x[:, 0], experience)
    last = tf.nest.map_structure(lambda x: x[:, -1], experience)
    now, policy_step, then = trajectory.to_transition(first, last)
    then = then._replace(step_type=last.step_type, reward=joined.returns, discount=joined.discounts)
    return trajectory.Transition(now, policy_step, then)
