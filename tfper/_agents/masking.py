"""Keeps out of an agent's loss what follows a terminal, and a window's padding and burn-in."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.trajectories import Trajectory, time_step

from tfper._agents import experiences, trainers
from tfper._xla import ops

Masker = Callable[[Any, tf.Tensor], tuple[Any, tf.Tensor | float]]
"""Maps (experience, ids) to the experience to train on, and a factor of 0 or 1 for each row."""


def masker(agent: Any, windows: str | None) -> Masker:
    """Returns the masker that an agent needs under a value of `windows`."""
    length, is_padded = agent.train_sequence_length, windows == "padded"
    is_recurrent_dqn = length is None and isinstance(agent, dqn_agent.DqnAgent)
    if is_padded and not (length == 2 or is_recurrent_dqn):
        raise ValueError(
            f'This {type(agent).__name__} cannot leave the padding of windows="padded" out of its '
            'loss. Only a recurrent DQN and one-step agents can. Use "n_step" for an n-step agent, '
            'and "in_episode" for a recurrent one.'
        )

    def mask(experience: Any, ids: tf.Tensor) -> tuple[Any, tf.Tensor | float]:
        if experiences.is_transition(experience):
            return _hide_final_observations(experience), 1.0
        # DQN gives no loss and no error to a step from a `LAST` frame.
        kept, step_type, last = 1.0, experience.step_type, time_step.StepType.LAST
        is_terminal = experience.is_last() & tf.equal(experience.discount, 0)
        if is_padded:  # A step needs its next observation, unless it is a terminal.
            usable = (ids[:, 1:] >= 0) | is_terminal[:, :-1]
            if length == 2:
                kept = tf.cast(usable[:, 0], tf.float32)
            else:
                step_type = tf.where(tf.concat([usable, ids[:, -1:] >= 0], 1), step_type, last)
        if not trainers.is_supported(agent):
            return experience, kept
        if length is not None:
            hidden = _after_first(tf.equal(experience.discount, 0))
        elif windows == "n_step":  # What follows a terminal is unchecked, and may hold breaks.
            hidden = _after_first(is_terminal)
            step_type = tf.where(hidden, last, step_type)
        else:
            hidden = tf.pad(is_terminal[:, :-1], [[0, 0], [1, 0]])
        return _hide_frames(experience, hidden)._replace(step_type=step_type), kept

    return mask


def without_burn_in(windows: Trajectory, burn_in: int, starts_episode: tf.Tensor) -> Trajectory:
    """Marks the first steps as `LAST`, which a recurrent DQN reads but does not learn from.

    A window that starts its episode has nothing earlier to remember, so all its steps count.
    """
    is_early = tf.range(tf.shape(windows.step_type)[1]) < burn_in
    only_warms_up = is_early & ~starts_episode[:, None]
    step_type = tf.where(only_warms_up, time_step.StepType.LAST, windows.step_type)
    return windows._replace(step_type=step_type)


def _hide_final_observations(transition: Any) -> Any:
    """A discount of 0 does not cancel a NaN, so the next observation becomes the first one."""
    now, _, then = experiences.as_transition(transition)
    ends = tf.equal(then.discount, 0)
    if ends.shape.rank > 1:  # A recurrent network reads on past a mere discount of 0.
        ends &= then.is_last()
    hide = functools.partial(ops.where_rows, ends)
    observation = tf.nest.map_structure(hide, now.observation, then.observation)
    return transition._replace(next_time_step=then._replace(observation=observation))


def _hide_frames(windows: Any, hidden: tf.Tensor) -> Any:
    """Gives the `[B, T]` hidden frames the numbers of their window's first, which is learnt anyway.

    If that is a boundary frame, it may follow a terminal too, and loses what is not finite.
    """
    is_first_boundary = windows.is_boundary() & (tf.range(tf.shape(hidden)[1]) < 1)

    def hide(values: tf.Tensor) -> tf.Tensor:
        if values.dtype.is_floating:
            finite = tf.where(tf.math.is_finite(values), values, tf.zeros_like(values))
            values = ops.where_rows(is_first_boundary, finite, values)
        return ops.where_rows(hidden, values[:, :1], values)

    names = "observation", "action", "reward", "discount"
    return windows._replace(**{n: tf.nest.map_structure(hide, getattr(windows, n)) for n in names})


def _after_first(flags: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(flags, tf.int32), 1, exclusive=True) > 0
