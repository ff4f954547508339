"""Real vector environments, in each autoreset mode."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AutoresetMode

import tfper
from tests.support.buffers import FLAGS, NUMBER
from tests.support.playing import play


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
