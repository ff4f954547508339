"""Keeps out of an agent's loss what follows a terminal, and a window's padding and burn-in."""

import functools
from collections.abc import Callable

import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.agents.tf_agent import TFAgent
from tf_agents.trajectories import Trajectory, time_step

from tfper._agents import experiences, trainers
from tfper._types import Nest
from tfper._xla import ops

Masker = Callable[[Nest, tf.Tensor], tuple[Nest, tf.Tensor | float]]
"""Maps (experience, ids) to the experience to train on, and a factor of 0 or 1 for each row."""


def masker(agent: TFAgent, windows: str | None) -> Masker:
    """Returns the masker that an agent needs under a value of `windows`."""
    is_recurrent = agent.train_sequence_length is None
    has_one_step = agent.train_sequence_length == 2
    is_recurrent_dqn = is_recurrent and isinstance(agent, dqn_agent.DqnAgent)
    if windows == "padded" and not (has_one_step or is_recurrent_dqn):
        raise ValueError(
            f'This {type(agent).__name__} cannot leave the padding of windows="padded" out of its '
            'loss. Only a recurrent DQN and one-step agents can. Use "n_step" for an n-step agent, '
            'and "in_episode" for a recurrent one.'
        )

    def mask(experience: Nest, ids: tf.Tensor) -> tuple[Nest, tf.Tensor | float]:
        if experiences.is_transition(experience):
            return _hide_final_observations(experience), 1.0
        kept = 1.0
        if windows == "padded" and has_one_step:
            kept = tf.cast(_usable_steps(experience, ids)[:, 0], tf.float32)
        if not trainers.is_supported(agent):  # tfper cannot know what its loss makes of a change.
            return experience, kept
        if not is_recurrent:
            return _hide_frames(experience, _after_first(tf.equal(experience.discount, 0))), kept
        return _mask_sequences(experience, ids, windows), kept

    return mask


def without_burn_in(windows: Trajectory, burn_in: int, starts_episode: tf.Tensor) -> Trajectory:
    """Marks the first steps as `LAST`, which a recurrent DQN reads but does not learn from.

    A window that starts its episode has nothing earlier to remember, so all its steps count.
    """
    is_early = tf.range(tf.shape(windows.step_type)[1]) < burn_in
    only_warms_up = is_early & ~starts_episode[:, None]
    step_type = tf.where(only_warms_up, time_step.StepType.LAST, windows.step_type)
    return windows._replace(step_type=step_type)


def _is_terminal(windows: Trajectory) -> tf.Tensor:
    return windows.is_last() & tf.equal(windows.discount, 0)


def _usable_steps(windows: Trajectory, ids: tf.Tensor) -> tf.Tensor:
    """Whether each of `[B, T-1]` steps is a terminal, or has a next frame. Padding has id -1."""
    return (ids[:, 1:] >= 0) | _is_terminal(windows)[:, :-1]


def _mask_sequences(windows: Trajectory, ids: tf.Tensor, rule: str | None) -> Trajectory:
    """Masks a recurrent agent's windows. A step from a `LAST` frame gets no loss and no error."""
    step_type = windows.step_type
    if rule == "padded":
        is_kept = tf.concat([_usable_steps(windows, ids), ids[:, -1:] >= 0], 1)
        step_type = tf.where(is_kept, step_type, time_step.StepType.LAST)
    if rule == "n_step":  # What follows a terminal is unchecked, and may hold breaks.
        hidden = _after_first(_is_terminal(windows))
        step_type = tf.where(hidden, time_step.StepType.LAST, step_type)
    else:  # Only the observation right after a terminal is hidden.
        hidden = tf.pad(_is_terminal(windows)[:, :-1], [[0, 0], [1, 0]])
    return _hide_frames(windows, hidden)._replace(step_type=step_type)


def _hide_final_observations(transition: Nest) -> Nest:
    """Repeats the current observation after a terminal. A discount of 0 would not cancel a NaN."""
    now, _, then = experiences.as_transition(transition)
    ends = tf.equal(then.discount, 0)
    if ends.shape.rank > 1:  # A recurrent network reads on past a mere discount of 0.
        ends &= then.is_last()
    hide = functools.partial(ops.where_rows, ends)
    observation = tf.nest.map_structure(hide, now.observation, then.observation)
    return transition._replace(next_time_step=then._replace(observation=observation))


def _hide_frames(windows: Trajectory, hidden: tf.Tensor) -> Trajectory:
    """Replaces the `[B, T]` hidden frames, which may hold NaN, by their window's first frame.

    That frame reaches the loss in any case. But if it is a boundary frame, it may follow a terminal
    and hold NaN itself. So there, values that are not finite become 0.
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
