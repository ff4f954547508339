"""A recurrent TF-Agents DQN on CartPole-v1, which sees the cart and the pole but no velocities."""

import os
from collections.abc import Callable

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import gymnasium as gym
import numpy as np
import tf_keras
from absl import app, flags
from tf_agents.agents.dqn import dqn_agent
from tf_agents.keras_layers import DynamicUnroll
from tf_agents.networks import sequential
from tf_agents.utils import common

import tfper

STEPS = flags.DEFINE_integer("steps", 20_000, "Training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 2_000, "Training steps between scores.", lower_bound=1)
MEMORY = flags.DEFINE_bool("memory", True, "With --nomemory, a dense layer replaces the GRU.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environments and the buffer.")

WINDOW = 12
BURN_IN = 3  # A window's first steps lack the velocities, until the GRU has worked them out.
BATCH_SIZE = 32
EPISODES = 20


def make_envs(count: int) -> gym.vector.VectorEnv:
    """Returns environments that show only the two positions, each scaled to about [-1, 1]."""
    space, scale = gym.spaces.Box(-np.inf, np.inf, [2]), np.array([1, 10], np.float32)

    def hide(env: gym.Env) -> gym.Wrapper:
        return gym.wrappers.TransformObservation(env, lambda x: x[::2] * scale, space)

    return gym.make_vec("CartPole-v1", count, "sync", wrappers=[hide])


def score(act: Callable[..., np.ndarray], seed: int) -> float:
    """Returns the mean return of the first episode of each environment."""
    envs, running, total = make_envs(EPISODES), np.ones(EPISODES, bool), 0.0
    observation, is_first = envs.reset(seed=seed)[0], True
    while running.any():
        observation, reward, terminated, truncated, _ = envs.step(act(observation, is_first))
        total, is_first = total + reward @ running, False
        running &= ~(terminated | truncated)
    return total / EPISODES


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(SEED.value)
    envs = tfper.record(make_envs(4), 25_000, chunk=32, windows="padded")
    layers, counter = tf_keras.layers, common.create_variable("train_step")
    core = DynamicUnroll(layers.GRUCell(32)) if MEMORY.value else layers.Dense(32, "tanh")
    network = sequential.Sequential([core, layers.Dense(64, "relu"), layers.Dense(2)])
    decay = tf_keras.optimizers.schedules.PolynomialDecay
    exploration = decay(1.0, max(STEPS.value // 10, 1), 0.05)
    agent = dqn_agent.DdqnAgent(
        *tfper.agent_specs(envs),
        network,
        tf_keras.optimizers.Adam(decay(2e-3, STEPS.value, 1e-5), jit_compile=False),
        epsilon_greedy=lambda: exploration(counter),
        gamma=0.99,
        target_update_tau=0.02,
        train_step_counter=counter,
    )
    agent.initialize()
    train = tfper.make_train_step(
        agent,
        envs.replay,
        BATCH_SIZE,
        num_steps=WINDOW if MEMORY.value else None,
        burn_in=BURN_IN if MEMORY.value else 0,
        min_frames=1000,
    )
    train_and_act = tfper.make_act(agent.collect_policy, train=train)
    greedy = tfper.make_act(agent.policy)

    observation, _info = envs.reset(seed=SEED.value)
    for step in range(1, STEPS.value + 1):
        observation, *_rest = envs.step(train_and_act(observation, is_first=envs.is_first))
        if step % ROUND.value == 0:
            print(f"Step {step}/{STEPS.value}: return {score(greedy, 0):.0f}", flush=True)
    print(f"Mean return over {EPISODES} episodes: {score(greedy, 100):.1f}")


if __name__ == "__main__":
    app.run(main)
