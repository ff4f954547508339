"""Gymnasium environments that cost nothing, so that an iteration's time is the agent's."""

from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.workload import EPISODE_LENGTH

ATARI = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
BUTTONS = gym.spaces.Discrete(6)
JOINTS = gym.spaces.Box(-1, 1, (17,), np.float32)
TORQUES = gym.spaces.Box(-1, 1, (6,), np.float32)


class FreeEnv(gym.Env):
    """Plays one episode of random observations and rewards over and over.

    The observations of `ATARI` are stacks of four images, which move on by one image at each step.
    """

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        self._observations = [observation_space.sample() for _ in range(EPISODE_LENGTH + 1)]
        if observation_space == ATARI:
            images = np.stack([stack[..., 0] for stack in self._observations], -1)
            times = np.maximum(np.arange(EPISODE_LENGTH + 1)[:, None] + np.arange(-3, 1), 0)
            self._observations = [np.ascontiguousarray(images[..., four]) for four in times]
        self._rewards = np.random.default_rng(0).normal(size=EPISODE_LENGTH + 1).tolist()
        self._time = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self._time = 0
        return self._observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._time += 1
        terminated = self._time == EPISODE_LENGTH
        return self._observations[self._time], self._rewards[self._time], terminated, False, {}
