"""Reads the specs of a frame from the spaces of a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

from tfper import _install

_install.require("gymnasium", '"gymnasium>=1.1"')

import gymnasium as gym
import tensorflow as tf
from gymnasium.vector import VectorEnv

from tfper._sources import frames
from tfper._types import Nest

_ARRAY_SPACES = (
    gym.spaces.Box,
    gym.spaces.Discrete,
    gym.spaces.MultiDiscrete,
    gym.spaces.MultiBinary,
)


def batch_shape(env: object) -> list[int]:
    """Returns the leading axes of an environment's values. It raises for what is no environment."""
    if isinstance(env, VectorEnv):
        return [env.num_envs]
    if isinstance(env, gym.Env):
        return []
    _refuse_old_gym(getattr(env, "observation_space", None), "env.observation_space")
    raise TypeError(f"env must be a Gymnasium Env or VectorEnv, not {type(env).__name__}.")


def frame_spec(env: gym.Env | VectorEnv, reward_spec: tf.TensorSpec | None) -> dict[str, Nest]:
    """Returns the spec of the five standard fields."""
    if reward_spec is None:
        rewards = getattr(env.unwrapped, "reward_space", None)  # MO-Gymnasium has one.
        reward_spec = tf.TensorSpec(getattr(rewards, "shape", []))
    observation, action = map_spaces(lambda x, _: frames.spec_for(x.shape, x.dtype), env)
    return frames.frame_spec(observation, action, reward_spec)


def extreme_actions(env: gym.Env | VectorEnv) -> list[int]:
    """Returns the least and the largest action of a `Discrete` space, and for any other none."""
    space = env.single_action_space if isinstance(env, VectorEnv) else env.action_space
    if not isinstance(space, gym.spaces.Discrete):
        return []
    return [int(space.start), int(space.start + space.n - 1)]


def map_spaces(
    function: Callable[[Any, str], object], env: object, skip_text: bool = False
) -> tuple[Nest, Nest]:
    """Returns nests of `function(space, its name)` for one environment's observation and action.

    `env` may also be a Minari data set, which has the same two spaces.
    """

    def nest_of(space: gym.Space, name: str) -> Nest:
        if isinstance(space, _ARRAY_SPACES):
            return function(space, name)
        if isinstance(space, gym.spaces.Dict):
            parts = space.spaces
            if skip_text:
                parts = {key: x for key, x in parts.items() if not isinstance(x, gym.spaces.Text)}
            return {key: nest_of(part, f"{name}[{key!r}]") for key, part in parts.items()}
        if isinstance(space, gym.spaces.Tuple):
            return tuple(nest_of(part, f"{name}[{i}]") for i, part in enumerate(space))
        _refuse_old_gym(space, name)
        raise TypeError(
            f"{name} is a {type(space).__name__} space, which has no fixed shape of numbers. Wrap "
            "env to have only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple spaces."
        )

    def of_attribute(name: str) -> Nest:
        name = f"single_{name}" if isinstance(env, VectorEnv) else name
        return nest_of(getattr(env, name), f"env.{name}")

    return of_attribute("observation_space"), of_attribute("action_space")


def _refuse_old_gym(space: object, name: str) -> None:
    """Its classes have the same names as Gymnasium's, so a message must tell them apart."""
    if any(kind.__module__.startswith("gym.") for kind in type(space).__mro__):
        raise TypeError(
            f"{name} is a space of the old Gym, and not of Gymnasium. Build env with "
            "gymnasium.make. An environment of TF-Agents has its own time_step_spec() and "
            "action_spec(), and adds its steps through a driver."
        )
