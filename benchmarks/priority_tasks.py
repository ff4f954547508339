"""The tasks of `benchmarks.priorities`. They were fixed before any of them was run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.agents import SacAgent, TFAgent
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks import sequential
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.utils import common

import tfper

layers = tf_keras.layers


@dataclasses.dataclass(frozen=True)
class Dqn:
    """A double DQN. Its epsilon falls from 1 to 0.05."""

    exploring_updates: int
    loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = common.element_wise_huber_loss
    learning_rate: float = 1e-3
    sees_images: bool = False

    def __call__(self, envs: gym.vector.VectorEnv, updates: tf.Variable) -> TFAgent:
        steps, actions = tfper.agent_specs(envs)
        linear = tf_keras.optimizers.schedules.PolynomialDecay
        exploration = linear(1.0, self.exploring_updates, 0.05)
        return DdqnAgent(
            steps,
            actions,
            sequential.Sequential([*self._torso(), layers.Dense(int(actions.maximum) + 1)]),
            tf_keras.optimizers.Adam(self.learning_rate),
            epsilon_greedy=lambda: exploration(updates),
            td_errors_loss_fn=self.loss,
            gamma=0.99,
            target_update_tau=0.01,
            train_step_counter=updates,
        )

    def _torso(self) -> Sequence[tf_keras.layers.Layer]:
        as_floats = layers.Rescaling(1.0)
        if not self.sees_images:
            return as_floats, layers.Dense(64, "relu"), layers.Dense(64, "relu")
        convolution = layers.Conv2D(16, 3, activation="relu")
        return as_floats, convolution, layers.Flatten(), layers.Dense(128, "relu")


def sac(envs: gym.vector.VectorEnv, updates: tf.Variable) -> TFAgent:
    steps, actions = tfper.agent_specs(envs)
    actor = ActorDistributionNetwork(
        steps.observation,
        actions,
        fc_layer_params=(64, 64),
        continuous_projection_net=TanhNormalProjectionNetwork,
    )
    critic = CriticNetwork((steps.observation, actions), joint_fc_layer_params=(64, 64))
    optimizers = [tf_keras.optimizers.Adam(1e-3) for _ in range(3)]
    options: dict[str, Any] = {"target_update_tau": 0.005, "gamma": 0.99}
    return SacAgent(
        steps, actions, critic, actor, *optimizers, train_step_counter=updates, **options
    )


class NoisyRewards(gym.RewardWrapper):
    """Adds normal noise to each reward, twice as large as the reward of a step."""

    def reward(self, reward: Any) -> float:
        return reward + self.np_random.normal(0, 2)


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    game = BaseEnv("breakout", use_minimal_action_set=True)
    as_bytes = gym.wrappers.DtypeObservation(game, np.uint8)
    return gym.wrappers.TimeLimit(as_bytes, 1000)


@dataclasses.dataclass(frozen=True)
class Task:
    make_env: Callable[[], gym.Env]
    make_agent: Callable[[gym.vector.VectorEnv, tf.Variable], TFAgent]
    steps: int
    """In one step, all environments move and the agent trains once."""
    environments: int = 4
    batch_size: int = 64
    n_step: int = 1
    test_episodes: int = 10
    training_wrapper: Callable[[gym.Env], gym.Env] = gym.Wrapper


TASKS = {
    "cartpole": Task(
        lambda: gym.make("CartPole-v1"),
        Dqn(4_000, common.element_wise_squared_loss),
        steps=20_000,
        n_step=3,
    ),
    "frozen_lake": Task(
        lambda: gym.wrappers.FlattenObservation(gym.make("FrozenLake8x8-v1")),
        Dqn(15_000),
        steps=30_000,
        environments=8,
        test_episodes=50,
    ),
    "noisy_acrobot": Task(
        lambda: gym.make("Acrobot-v1"),
        Dqn(4_000),
        steps=20_000,
        n_step=3,
        training_wrapper=NoisyRewards,
    ),
    "pendulum": Task(
        lambda: gym.make("Pendulum-v1"),
        sac,
        steps=10_000,
        environments=1,
        batch_size=256,
    ),
    "breakout": Task(
        breakout,
        Dqn(8_000, learning_rate=2.5e-4, sees_images=True),
        steps=40_000,
        batch_size=32,
    ),
}
