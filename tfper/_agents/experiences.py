"""The two forms of experience that agents train on: windows of frames, and `Transition`s."""

from typing import Any

import tensorflow as tf
from tf_agents.trajectories import trajectory

from tfper._agents import private
from tfper._xla import ops


def is_transition(value: Any) -> bool:
    """Whether a spec or batch holds whole transitions, as agents judge it."""
    return private.is_transition_like(value)


def as_transition(experience: Any, gamma: Any = None) -> trajectory.Transition:
    """Turns a window into its steps or, given `gamma`, into one n-step transition."""
    if is_transition(experience):
        return private.as_named_transition(experience)
    if gamma is None:
        return trajectory.to_transition(experience)
    # `to_n_step_transition` has a loop, at which the host would wait for a GPU.
    steps = [tf.transpose(x[:, :-1]) for x in (experience.reward, experience.discount)]
    reward, discount = ops.fold_rows(
        lambda a, b: (a[0] + gamma * a[1] * b[0], gamma * a[1] * b[1]), steps
    )
    first, last = (tf.nest.map_structure(lambda x, at=at: x[:, at], experience) for at in (0, -1))
    now, policy_step, then = trajectory.to_transition(first, last)
    then = then._replace(step_type=last.step_type, reward=reward, discount=discount)
    return trajectory.Transition(now, policy_step, then)
