"""`agent_specs`: the specs of an agent for a Gymnasium environment or a Minari data set."""

from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.specs import tensor_spec
from tf_agents.trajectories import time_step

from tfper._datasets import episodes
from tfper._sources import frames
from tfper._types import Nest, TensorLike

_WIDER = {
    tf.bool: tf.int32,
    tf.int8: tf.int32,
    tf.int16: tf.int32,
    tf.uint16: tf.int32,
    tf.uint32: tf.int64,
}


def agent_specs(env: Any) -> tuple[time_step.TimeStep, Nest]:
    """Returns the `time_step_spec` and `action_spec` of an agent for one environment, with bounds.

    `env` is a Gymnasium `Env` or `VectorEnv`, or a `MinariDataset`. The specs are those of the
    buffer that `record` or `from_minari` builds. So float64 becomes float32, and a data set has the
    types of its arrays, and no text. Bools and short integers become int32, since TF-Agents can
    sample no other than uint8. The buffer still stores them in their own type.
    """
    from tfper._sources import spaces

    if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
        raise TypeError(f"env must be a Gymnasium environment or a MinariDataset, not {env!r}.")
    is_data_set = hasattr(env, "iterate_episodes")
    specs = spaces.map_spaces(_bounded, env, skip_text=is_data_set)
    first = next(iter(env), None) if is_data_set else None
    if first:
        specs = episodes.map_arrays(_with_type_of, specs, (first.observations, first.actions))
    observation, action = tf.nest.map_structure(_widened, specs)
    return time_step.time_step_spec(observation), action


def _widened(spec: tensor_spec.BoundedTensorSpec) -> tensor_spec.BoundedTensorSpec:
    dtype = _WIDER.get(spec.dtype, spec.dtype)
    return tensor_spec.BoundedTensorSpec(spec.shape, dtype, spec.minimum, spec.maximum)


def _with_type_of(
    spec: tensor_spec.BoundedTensorSpec, values: TensorLike
) -> tensor_spec.BoundedTensorSpec:
    dtype = frames.spec_for([], np.asarray(values).dtype).dtype
    return tensor_spec.BoundedTensorSpec(spec.shape, dtype, spec.minimum, spec.maximum)


def _bounded(space: Any, name: str) -> tensor_spec.BoundedTensorSpec:
    spec = frames.spec_for(space.shape, space.dtype)
    start = getattr(space, "start", 0)
    if "action_space" in name and np.any(start):
        raise ValueError(
            f"{name} is {space}, but an agent's actions must start at 0. Shift them with "
            "gymnasium.wrappers.TransformAction, and record that environment."
        )
    if hasattr(space, "low"):
        bounds = space.low, space.high
    else:  # MultiBinary has no `start`.
        choices = getattr(space, "nvec", getattr(space, "n", 0)) if hasattr(space, "start") else 2
        bounds = start, start + choices - 1
    with np.errstate(over="ignore"):
        if "action_space" in name and space.dtype == np.float64:
            bounds = _rounded_inwards(space.low, space.high)
        return tensor_spec.BoundedTensorSpec(spec.shape, spec.dtype, *bounds)


def _rounded_inwards(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns bounds in float32. The nearest to 0.1 is above it, and so outside the space."""
    least = low.astype(np.float32)
    most = high.astype(np.float32)
    least = np.where(least < low, np.nextafter(least, most), least)
    most = np.where(most > high, np.nextafter(most, least), most)
    return least, most
