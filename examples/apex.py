"""Ape-X on Ray: actors play CartPole-v1 in processes of their own. One learner has the buffer.

Without --address it starts Ray on this machine. With it, the actors spread over that cluster.
"""

import os
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import quiet  # noqa: F401

# isort: split
import double_dqn
import gymnasium as gym
import keras
import numpy as np
import report
import tensorflow as tf
from absl import app, flags

import tfper

try:
    import ray
    from ray.util.queue import Queue
except ImportError:
    raise SystemExit("This example needs Ray. Run: pip install ray") from None

ADDRESS = flags.DEFINE_string("address", "local", "A Ray cluster's address, or 'auto'.")
ACTORS = flags.DEFINE_integer("actors", 2, "Actor processes.", lower_bound=1)
ENVIRONMENTS = flags.DEFINE_integer("environments", 2, "Environments of each actor.", lower_bound=1)
RATIO = flags.DEFINE_float("ratio", 0.25, "Training steps for each frame.", lower_bound=0.001)
STEPS = flags.DEFINE_integer("steps", 60_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 2_000, "Training steps between scores.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Transitions in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environments and the buffer.")
CURVE = flags.DEFINE_string("curve", "apex.png", "Where to save the learning curve.")

ROLLOUT, N_STEP, GAMMA, TAU = 32, 3, 0.99, 0.01
FIELDS = "observation", "action", "reward", "terminated", "truncated"


@ray.remote(num_cpus=0)
class Weights:
    """Holds the learner's latest weights for the actors."""

    def set(self, weights: list[np.ndarray]) -> None:
        self.weights = weights

    def get(self) -> list[np.ndarray]:
        return self.weights


@ray.remote(num_cpus=0, max_retries=-1, scheduling_strategy="SPREAD")  # Ray restarts it if it dies.
def play(writer: Any, latest: Any, count: int, exploration: float, seed: int) -> None:
    """Sends rollouts of `count` environments, with their one-step errors as priorities."""
    print(f"An actor runs as process {os.getpid()}", flush=True)
    envs, random = gym.make_vec("CartPole-v1", count), np.random.default_rng(seed)
    observation, _ = envs.reset(seed=seed)

    def values_of(x: np.ndarray) -> np.ndarray:
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            x = np.maximum(x @ kernel + bias, 0)
        return x @ weights[-2] + weights[-1]

    while True:
        weights, steps = ray.get(latest.get.remote()), []
        for _step in range(ROLLOUT):
            values, explore = values_of(observation), random.random(count) < exploration
            action = np.where(explore, random.integers(2, size=count), values.argmax(1))
            following, reward, terminated, truncated, _ = envs.step(action)
            target = reward + GAMMA * ~terminated * values_of(following).max(1)
            error = target - values[np.arange(count), action]
            steps.append((observation, action, reward, terminated, truncated, error))
            observation = following
        *fields, errors = (np.stack(field, 1) for field in zip(*steps, strict=True))
        writer.add_sequence(dict(zip(FIELDS, fields, strict=True)), errors)


def main(_: list[str]) -> None:
    ray.init(ADDRESS.value, include_dashboard=False)
    keras.utils.set_random_seed(SEED.value)
    agent, count = double_dqn.for_cartpole(STEPS.value, TAU), ENVIRONMENTS.value
    games = gym.make_vec("CartPole-v1", ACTORS.value * count)
    buffer = tfper.record(games, 50_000, beta=0.4).replay  # Ape-X keeps beta at 0.4.
    queue = Queue(ACTORS.value, {"num_cpus": 0})
    inbox = tfper.Inbox(buffer, queue, RATIO.value * BATCH_SIZE.value, min_frames=1000)

    latest = Weights.remote()  # type: ignore[attr-defined]
    ray.get(latest.set.remote(agent.online.get_weights()))
    for i, exploration in enumerate(np.geomspace(0.4, 0.02, ACTORS.value)):
        writer = inbox.writer(range(i * count, (i + 1) * count))
        play.remote(writer, latest, count, exploration, (SEED.value * ACTORS.value + i) * count)

    @tf.function(jit_compile=True)
    def train_step() -> None:
        batch, info = buffer.sample_transitions(BATCH_SIZE.value, N_STEP, gamma=GAMMA)
        buffer.update_priorities(info.keys, agent.learn(batch, info.weights))

    act = tf.function(agent.act, jit_compile=True)
    for steps in report.rounds(act, STEPS.value, ROUND.value, CURVE.value):
        for step in steps:
            inbox.wait(BATCH_SIZE.value, timeout=300)
            train_step()
            if step % 16 == 0:
                latest.set.remote(agent.online.get_weights())
    ray.shutdown()


if __name__ == "__main__":
    app.run(main)
