"""What the examples share: a score on Gymnasium's own CartPole, and a learning curve."""

from collections.abc import Callable, Mapping

import gymnasium as gym
import numpy as np
from matplotlib import figure

BEST_SCORE = 500

Policy = Callable[[np.ndarray], np.ndarray]
"""Maps a batch of observations to actions."""


def gym_score(act: Policy, episodes: int = 5, seed: int = 0) -> float:
    """Returns a policy's mean return on CartPole-v1."""
    envs = [gym.make("CartPole-v1") for _ in range(episodes)]
    observations = np.stack([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])
    running, total = set(range(episodes)), 0.0
    while running:
        actions = np.asarray(act(observations))
        for i in list(running):
            observations[i], reward, *ends, _ = envs[i].step(int(actions[i]))
            total += float(reward)
            if any(ends):
                running.remove(i)
    return total / episodes


def print_score(act: Policy) -> None:
    """Scores a policy on episodes that no learning curve has used."""
    print(f"Mean return over 20 episodes of CartPole-v1: {gym_score(act, 20, 100):.1f}")


def save_curve(path: str, returns: Mapping[int, float]) -> None:
    """Plots the greedy policy's return against the number of training steps."""
    axes = figure.Figure(layout="tight").subplots()
    axes.plot(list(returns), list(returns.values()), marker=".")
    axes.set(xlabel="training steps", ylabel="mean return of the greedy policy", ylim=0)
    axes.figure.savefig(path)
    print(f"Saved the learning curve to {path}")
