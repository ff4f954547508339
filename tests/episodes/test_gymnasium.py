"""Real vector environments, in each autoreset mode, and real Pong through each stacking wrapper."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from ale_py.vector_env import AtariVectorEnv
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode

import tfper
from tests.support.buffers import FLAGS, NUMBER, same_bits

gym.register_envs(ale_py)


def play(envs, steps):
    """Yields each step's frames. It resets by hand where the environments do not."""
    observation, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        following, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        yield {"observation": observation, "terminated": terminated, "truncated": truncated}
        observation, ended = following, terminated | truncated
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            observation, _ = envs.reset(options={"reset_mask": ended})


class Counting(gym.Wrapper):
    """Shows the episode's number, and the steps taken in it, in place of the observation."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 10**6, (2,), np.int64)
        self.episode = 0

    def reset(self, **arguments):
        self.episode, self.steps = self.episode + 1, 0
        return np.array([self.episode, 0]), self.env.reset(**arguments)[1]

    def step(self, action):
        self.steps += 1
        return np.array([self.episode, self.steps]), *self.env.step(action)[1:]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_exactly_the_windows_with_a_right_return_are_drawn(mode):
    envs = gym.vector.SyncVectorEnv(
        [lambda: Counting(gym.make("CartPole-v1", max_episode_steps=18))] * 4, autoreset_mode=mode
    )
    spec = {**FLAGS, "observation": tf.TensorSpec([2], NUMBER.dtype)}
    buffer = tfper.PrioritizedReplay(spec, 4, 256, autoreset=envs.metadata["autoreset_mode"])
    frames = list(play(envs, 256))
    for frame in frames:
        buffer.add_batch(frame)
    episodes, terminated, truncated = (
        np.array([frame[name] for frame in frames]) for name in ("observation", *FLAGS)
    )
    assert min(terminated.sum(), (truncated & ~terminated).sum()) > 10

    def is_right(time, lane):
        for step in range(3):
            if terminated[time + step, lane]:
                return True
            if (episodes[time + step + 1, lane] - episodes[time + step, lane]).tolist() != [0, 1]:
                return False
        return True

    expected = {4 * time + lane for time in range(253) for lane in range(4) if is_right(time, lane)}
    assert set(buffer.sample(4096, 4)[1].keys.numpy()) == expected


def wrapped(padding="reset", colour=False, nested=False):
    def make():
        pong = gym.make("ALE/Pong-v5", obs_type="rgb" if colour else "grayscale")
        space = gym.spaces.Box(0, 255, (40, 80, 3) if colour else (80, 80), np.uint8)
        rows = slice(34, 194, 4 if colour else 2)
        env = wrappers.TransformObservation(pong, lambda image: image[rows, ::2], space)
        env = wrappers.FrameStackObservation(wrappers.TimeLimit(env, 25), 4, padding_type=padding)
        if colour:  # As Keras wants them: four images on the axis of the channels.
            space = gym.spaces.Box(0, 255, (40, 80, 12), np.uint8)
            env = wrappers.TransformObservation(env, lambda x: np.concatenate(x, -1), space)
        return wrappers.TimeAwareObservation(env, flatten=False) if nested else env

    return gym.vector.SyncVectorEnv([make] * 2)


def native(**options):
    return AtariVectorEnv("pong", 2, max_num_frames_per_episode=140, **options)


@pytest.mark.parametrize(
    ("make", "stack"),
    [
        (wrapped, {"axis": 0}),
        (lambda: wrapped("zero"), {"axis": 0, "padding": "zero"}),
        (lambda: wrapped(colour=True), {}),
        (lambda: wrapped(nested=True), {"axis": 0, "field": ("observation", "obs")}),
        (native, {"axis": 0, "padding": "zero"}),
        (
            lambda: native(autoreset_mode="SameStep", grayscale=False),
            {"axis": 0, "padding": "zero"},
        ),
    ],
)
@pytest.mark.slow
def test_pong_is_stored_once_and_comes_back_bit_for_bit(make, stack):
    envs = make()
    frames = list(play(envs, 130))
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), frames[0])
    options = {
        "autoreset": envs.metadata["autoreset_mode"],
        "frame_stack": tfper.FrameStack(4, **stack),
    }
    buffer = tfper.PrioritizedReplay(spec, 2, 100, **options)
    for frame in frames:
        buffer.add_batch(frame)
    expected = tf.nest.map_structure(lambda *steps: np.stack(steps), *frames[30:])
    stored, live = buffer.read(np.arange(60, 260).reshape(100, 2))
    assert live.numpy().all() and expected["truncated"].sum() >= 4
    assert all(tf.nest.flatten(tf.nest.map_structure(same_bits, stored, expected)))
    whole = sum(field.nbytes for field in tf.nest.flatten(expected))
    assert int(buffer.stats().bytes_held) < 0.27 * whole


def test_the_wrong_padding_is_refused_by_name():
    stack = tfper.FrameStack(4, axis=0)
    spec = {**FLAGS, "observation": tf.TensorSpec([4, 84, 84], tf.uint8)}
    buffer = tfper.PrioritizedReplay(spec, 2, 100, autoreset="next_step", frame_stack=stack)
    with pytest.raises(tf.errors.InvalidArgumentError, match="axis and padding"):
        for frame in play(native(), 60):
            buffer.add_batch(frame)
