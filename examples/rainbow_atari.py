"""Data-efficient Rainbow on Atari 100k.

Its six parts are priorities, ten-step returns, distributions of returns, double Q-learning, a
dueling head and noisy layers. The small network is that of van Hasselt et al. (2019), "When to use
parametric models in reinforcement learning?". The rates, the returns and the target's period are
those of Dopamine's DER.gin. The priorities and the scale of the noise are those of Rainbow itself.
The noise stays on in the test episodes.
"""

import os
from typing import Any

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import atari
import experiment
import tensorflow as tf
import tf_keras
from absl import app
from tf_agents.agents import CategoricalDqnAgent
from tf_agents.networks import network
from tf_agents.trajectories import TimeStep
from tf_agents.utils import common

import tfper

BATCH_SIZE = 32
layers = tf_keras.layers


class NoisyDense(tf_keras.layers.Layer):
    """A dense layer whose weights get new factorized noise at each call, also while it acts."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units

    def build(self, input_shape: tf.TensorShape) -> None:
        bound = input_shape[-1] ** -0.5
        means = tf_keras.initializers.RandomUniform(-bound, bound)
        scales = tf_keras.initializers.Constant(0.5 * bound)
        shape = input_shape[-1], self.units
        self.kernel = self.add_weight("kernel", shape, initializer=means)
        self.kernel_scale = self.add_weight("kernel_scale", shape, initializer=scales)
        self.bias = self.add_weight("bias", [self.units], initializer="zeros")
        self.bias_scale = self.add_weight("bias_scale", [self.units], initializer=scales)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        def noise(size: int) -> tf.Tensor:
            normal = tf.random.normal([size])
            return tf.sign(normal) * tf.sqrt(tf.abs(normal))

        input_noise, output_noise = noise(inputs.shape[-1]), noise(self.units)
        noisy_part = (inputs * input_noise) @ self.kernel_scale + self.bias_scale
        return inputs @ self.kernel + self.bias + noisy_part * output_noise


class RainbowNetwork(network.Network):
    """Gives `[B, actions, atoms]` logits of the returns."""

    num_atoms = 51

    def __init__(self, observation_spec: tf.TensorSpec, num_actions: int, name: str = "Rainbow"):
        super().__init__(observation_spec, name=name)
        self.num_actions = num_actions
        self.torso = tf_keras.Sequential(
            [
                layers.Rescaling(1 / 255),
                layers.Permute([2, 3, 1]),
                layers.Conv2D(32, 5, 5, activation="relu"),
                layers.Conv2D(64, 5, 5, activation="relu"),
                layers.Flatten(),
            ]
        )
        self.value = self._head(self.num_atoms)
        self.advantages = self._head(num_actions * self.num_atoms)

    def call(self, observation: tf.Tensor, network_state: Any = (), **_: Any) -> tuple[Any, Any]:
        features = self.torso(observation)
        value = self.value(features)[:, None]
        advantages = tf.reshape(self.advantages(features), [-1, self.num_actions, self.num_atoms])
        return value + advantages - tf.reduce_mean(advantages, 1, keepdims=True), network_state

    @staticmethod
    def _head(outputs: int) -> tf_keras.Sequential:
        return tf_keras.Sequential([NoisyDense(256), layers.ReLU(), NoisyDense(outputs)])


class DoubleCategoricalDqnAgent(CategoricalDqnAgent):
    """The online network chooses the next action. The parent lets the target network choose."""

    def _next_q_distribution(self, next_time_steps: TimeStep) -> tf.Tensor:
        actions = self.policy.action(next_time_steps).action
        logits, _ = self._target_q_network(next_time_steps.observation)
        return tf.nn.softmax(tf.gather(logits, actions, batch_dims=1))


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(experiment.SEED.value)
    updates = common.create_variable("updates")
    all_updates = max(experiment.STEPS.value - atari.WARM_UP.value, 1)
    beta = tf_keras.optimizers.schedules.PolynomialDecay(0.4, all_updates, 1.0)

    envs = atari.record(alpha=0.5, beta=lambda: beta(updates))
    time_step_spec, action_spec = tfper.agent_specs(envs)
    agent = DoubleCategoricalDqnAgent(
        time_step_spec,
        action_spec,
        RainbowNetwork(time_step_spec.observation, int(action_spec.maximum) + 1),
        tf_keras.optimizers.Adam(1e-4, epsilon=1.5e-4),
        min_q_value=-10.0,
        max_q_value=10.0,
        epsilon_greedy=0.01,
        gamma=0.99,
        target_update_period=2_000,
        train_step_counter=updates,
    )
    agent.initialize()
    run = atari.make_run("rainbow", agent, envs)

    train = tfper.make_train_step(
        agent, envs.replay, BATCH_SIZE, n_step=10, min_frames=atari.WARM_UP.value
    )
    act = tfper.make_act(agent.collect_policy, train=train)
    print(act)

    observation, _info = envs.reset(seed=run.seed)
    for _step in run.steps(act):
        observation, *_rest = envs.step(act(observation))


if __name__ == "__main__":
    app.run(main)
