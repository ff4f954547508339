"""The DQN agent that the TF-Agents examples train on CartPole."""

import gym
import tensorflow as tf
import tf_keras
from tf_agents.agents.dqn import dqn_agent
from tf_agents.environments import py_environment, suite_gym, tf_environment
from tf_agents.networks import sequential
from tf_agents.policies import tf_policy
from tf_agents.trajectories import time_step as ts
from tf_agents.trajectories import trajectory
from tf_agents.utils import common


class Dqn:
    """A three-step double DQN, whose exploration and step size fall over `decay_steps`."""

    def __init__(
        self, time_step_spec: ts.TimeStep, action_spec: tf.TensorSpec, decay_steps: int
    ) -> None:
        layers = tf_keras.layers
        self._network = sequential.Sequential(
            [layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(2)]
        )
        decay = tf_keras.optimizers.schedules.PolynomialDecay
        exploration = decay(1.0, max(decay_steps // 10, 1), 0.05)
        counter = common.create_variable("train_step")
        self.agent = dqn_agent.DdqnAgent(
            time_step_spec,
            action_spec,
            q_network=self._network,
            optimizer=tf_keras.optimizers.Adam(decay(1e-3, decay_steps, 1e-5), jit_compile=False),
            epsilon_greedy=lambda: exploration(counter),
            n_step_update=3,
            gamma=0.99,
            target_update_tau=0.01,
            train_step_counter=counter,
        )
        self.agent.initialize()
        self._beta = decay(0.4, decay_steps, 1.0)

    def beta(self) -> tf.Tensor:
        """Rises from 0.4 to 1, as in the paper. That learns CartPole sooner than 1 does."""
        return self._beta(self.agent.train_step_counter)

    @tf.function
    def act(self, observations: tf.Tensor) -> tf.Tensor:
        """Returns the greedy actions."""
        return tf.argmax(self._network(observations)[0], axis=1)


def load_cartpole(seed: int) -> py_environment.PyEnvironment:
    """TF-Agents applies the time limit here. `suite_gym.load` would give that as a terminal."""
    game = gym.make("CartPole-v1").unwrapped
    game.reset(seed=seed)
    return suite_gym.wrap_env(game, max_episode_steps=500)


def play_step(
    env: tf_environment.TFEnvironment, policy: tf_policy.TFPolicy
) -> trajectory.Trajectory:
    """Steps every environment once. A driver would loop, and make the host wait for a GPU."""
    time_step = env.current_time_step()
    decision = policy.action(time_step)
    return trajectory.from_transition(time_step, decision, env.step(decision.action))
