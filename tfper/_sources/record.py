"""`record`. It imports Gymnasium only when it is called."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfper._actors.writer import Writer
from tfper._buffer.replay import PrioritizedReplay
from tfper._inputs import checks
from tfper._sending.sender import Sender
from tfper._sources import frames
from tfper._sources.recorder import Recorder


def record(
    env: Any,
    max_length: int | None = None,
    *,
    replay: PrioritizedReplay | Writer | None = None,
    environments: Any = None,
    chunk: int = 1,
    extra_spec: dict[str, Any] | None = None,
    info_spec: dict[str, Any] | None = None,
    reward_spec: tf.TensorSpec | None = None,
    **options: Any,
) -> Any:
    """Wraps a Gymnasium `Env` or `VectorEnv`, so that its steps go into the wrapper's `replay`.

    The wrapper behaves as `env` does, in any autoreset mode. It adds each step, each episode's last
    observation and each break. A step that is no end can be drawn after the next `step`, `reset` or
    `close`, which stores the observation that it led to. Its `is_first` says whether a reset gave
    the latest observations.

    Args:
      env: The environment. Its spaces give the specs of `observation` and `action`, with float64
        stored as float32. The other fields are `reward`, `terminated` and `truncated`.
      max_length: The number of frames to keep for each environment, in a new buffer.
      replay: A buffer to write to, in place of a new one, or the writer of an `Inbox`.
      environments: The indices of those in `replay` to write to, or None for all. It takes them
        over from any earlier `record`, which raises if it steps again.
      chunk: The steps to gather before they are added in one call. The wrapper's `flush` adds the
        steps that wait, and so do `close`, a save and an export.
      extra_spec: The specs of more fields, by name, such as a recurrent state. Pass their values to
        each step, as `step(action, extras={...})`. In a transition's `next_frame` they are None.
      info_spec: The specs of entries of `info`, by name, such as an action mask. Each is stored
        with the observation that it came with, so `next_frame` has it too.
      reward_spec: The spec of a reward. By default it follows MO-Gymnasium's `reward_space`, or
        else is a scalar.
      **options: Those of `PrioritizedReplay`, for a new buffer. `windows` defaults to
        "transitions".
    """
    from tfper._sources.wrappers import (
        RecordEnv,
        RecordVectorEnv,
        VectorEnv,
        gym,
        map_spaces,
        refuse_old_gym,
    )

    if not isinstance(env, gym.Env | VectorEnv):
        refuse_old_gym(getattr(env, "observation_space", None), "env.observation_space")
        raise TypeError(f"env must be a Gymnasium Env or VectorEnv, not {type(env).__name__}.")
    frames.check_arguments(replay, max_length, options, PrioritizedReplay | Writer)
    is_vector, chunk = isinstance(env, VectorEnv), checks.positive_int("chunk", chunk)
    if reward_spec is None:
        rewards = getattr(env.unwrapped, "reward_space", None)
        reward_spec = tf.TensorSpec(getattr(rewards, "shape", []))
    observation, action = map_spaces(lambda x, _: frames.spec_for(x.shape, x.dtype), env)
    spec = frames.frame_spec(observation, action, reward_spec)
    for name, more in ("extra_spec", extra_spec or {}), ("info_spec", info_spec or {}):
        if not isinstance(more, Mapping):
            raise TypeError(f"{name} must map names to specs, as in {{'tag': tf.TensorSpec([])}}.")
        if taken := sorted(spec.keys() & more.keys()):
            raise ValueError(f"{name} has {taken[0]!r}, which every frame has already. Rename it.")
        spec |= more
    if replay is None:
        if max_length is None or environments is not None:
            raise ValueError("Pass max_length for a new buffer, or replay and maybe environments.")
        replay = frames.new_buffer(spec, env.num_envs if is_vector else 1, max_length, options)
    sender = Sender(replay, environments, chunk)
    frames.check_buffer(sender, spec, map_spaces(lambda space, _: space.dtype, env))
    recorder = Recorder(sender, chunk, [env.num_envs] if is_vector else [], sorted(info_spec or ()))
    choices = env.single_action_space if is_vector else env.action_space
    if isinstance(choices, gym.spaces.Discrete):
        sender.sink.declare((), [int(choices.start), int(choices.start + choices.n - 1)])
    kind = RecordVectorEnv if is_vector else RecordEnv
    return kind(env, replay, recorder, spec, {*(extra_spec or ())})
