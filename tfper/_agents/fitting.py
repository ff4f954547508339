"""Fits the frames of `record` and the loaders, which are dicts, to an agent."""

import numpy as np
import tensorflow as tf
from tf_agents.agents.tf_agent import TFAgent
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import StepType, Trajectory

from tfper._agents import trainers
from tfper._episodes import resets
from tfper._inputs import Fields
from tfper._sending.sink import Sink
from tfper._types import Nest

_KNOWN_AFTER_ACTING = {"action", "reward", "terminated", "truncated", "done", "next_observation"}


class DictFrames:
    """Reads from dicts what an agent takes. The constructor raises if a spec does not fit."""

    def __init__(self, agent: TFAgent, sink: Sink, windows: str | None) -> None:
        stored = sink.options.fields.spec()
        self._agent = agent
        if not (isinstance(stored, dict) and stored.keys() >= {"observation", "action", "reward"}):
            raise ValueError(
                "buffer must hold Trajectories, or dicts with observation, action and reward. "
                "Build it with agent.collect_data_spec, or with tfper.record."
            )
        if windows == "any" and sink.options.stored_autoreset != "next_step":
            raise ValueError(
                'Under windows="any", an agent could not tell where these episodes end. Build the '
                'buffer with the option autoreset, and with windows="transitions" or "padded".'
            )
        wanted = agent.time_step_spec
        self.observed = _observed_fields(wanted.observation, stored)
        if late := sorted((sink.step_fields | _KNOWN_AFTER_ACTING) & {*self.observed}):
            raise ValueError(
                f"The agent observes {late[0]}, which exists only after it has acted. To show it "
                "the previous one, put that into info under another name, and use info_spec."
            )
        _check_specs("observation", wanted.observation, self._observed_in(stored))
        _check_specs("action", agent.action_spec, stored["action"])
        _check_specs("reward", wanted.reward, stored["reward"])
        _check_bounds(agent, sink.actions)

    def as_trajectory(
        self, windows: dict[str, Nest], starts_on_boundary: tf.Tensor | None
    ) -> Trajectory:
        """Returns `[B, T]` frames as an environment of TF-Agents would have given them."""
        spec = self._agent.time_step_spec
        shape = tf.shape(windows["terminated"])[:2]
        terminated, truncated = (tf.reshape(windows[x], shape) for x in ("terminated", "truncated"))
        ends = terminated | truncated
        first = tf.zeros_like(ends[:, 0]) if starts_on_boundary is None else starts_on_boundary
        after_end = tf.concat([first[:, None], ends[:, :-1]], 1)
        is_boundary = resets.is_reset_step(after_end, ends)
        following = tf.where(is_boundary, StepType.FIRST, StepType.MID)
        following = tf.where(ends, StepType.LAST, following)
        first = tf.where(is_boundary[:, :1], StepType.LAST, StepType.MID)
        return Trajectory(
            step_type=tf.concat([first, following[:, :-1]], 1),
            observation=self.observation(windows),
            action=self.action(windows),
            policy_info=self.policy_info(shape),
            next_step_type=following,
            reward=_cast(windows["reward"], spec.reward),
            discount=tf.cast(~terminated, spec.discount.dtype),
        )

    def observation(self, frame: dict[str, Nest]) -> Nest:
        return _cast(self._observed_in(frame), self._agent.time_step_spec.observation)

    def action(self, frame: dict[str, Nest]) -> Nest:
        return _cast(frame["action"], self._agent.action_spec)

    def policy_info(self, shape: tf.Tensor) -> Nest:
        """Returns zeros, which no supported agent reads."""
        return tensor_spec.zero_spec_nest(self._agent.collect_data_spec.policy_info, shape)

    def _observed_in(self, frame: dict[str, Nest]) -> Nest:
        names = self.observed
        return frame["observation"] if len(names) == 1 else {name: frame[name] for name in names}


def _observed_fields(wanted: Nest, stored: dict[str, Nest]) -> list[str]:
    """An agent may observe a dict of several fields, such as an action mask from `info_spec`."""
    keys = {*wanted} if isinstance(wanted, dict) else set()
    is_one_field = isinstance(stored["observation"], dict) and keys == stored["observation"].keys()
    is_several = {"observation"} < keys <= stored.keys() and not is_one_field
    return sorted(keys) if is_several else ["observation"]


def _check_specs(name: str, wanted: Nest, stored: Nest) -> None:
    given = Fields({name: stored})
    own = Fields({name: wanted})
    if not _converts(given, own):
        raise ValueError(
            f"The agent takes {own.describe()}, but buffer holds {given.describe()}. Build the "
            "agent with tfper.agent_specs, or convert the source. float64 is stored as float32."
        )


def _converts(given: Fields, own: Fields) -> bool:
    """Whether the fields are the same, but for integers and bools that are stored in fewer bits."""

    def fits(stored: tf.TensorSpec, wanted: tf.TensorSpec) -> bool:
        a = stored.dtype
        b = wanted.dtype
        is_narrower = a.is_integer and b.is_integer and b.min <= a.min and a.max <= b.max
        is_narrower = is_narrower or (a.is_bool and b.is_integer)
        return stored.shape == wanted.shape and (a == b or is_narrower)

    return given.paths == own.paths and all(map(fits, given.specs, own.specs))


def _cast(values: Nest, specs: Nest) -> Nest:
    pairs = zip(tf.nest.flatten(values), tf.nest.flatten(specs), strict=True)
    return tf.nest.pack_sequence_as(specs, [tf.cast(x, spec.dtype) for x, spec in pairs])


def _check_bounds(agent: TFAgent, actions: set[int]) -> None:
    for spec in map(tensor_spec.BoundedTensorSpec.from_spec, tf.nest.flatten(agent.action_spec)):
        if any(np.min(spec.minimum) > x or x > np.max(spec.maximum) for x in actions):
            raise ValueError(
                f"The agent's action is {spec}, but buffer's go from {min(actions)} to "
                f"{max(actions)}. Shift them to start at 0, and use agent_specs."
            )
        if trainers.is_supported(agent) and max(-np.min(spec.minimum), np.max(spec.maximum)) > 1e38:
            raise ValueError(
                f"The agent scales each action to its bounds, but has the action {spec}. Give the "
                "action space finite bounds, as gymnasium.wrappers.TransformAction can."
            )
