"""DrQ(ε) on Atari 100k: a dueling DQN with ten-step returns, which trains on augmented images.

The settings are those of Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the
Statistical Precipice". They draw uniformly, and so does this program unless it gets --priorities.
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
from absl import app, flags
from tf_agents.agents import DqnAgent
from tf_agents.networks import sequential
from tf_agents.utils import common

import tfper

PRIORITIES = flags.DEFINE_bool("priorities", False, "Draws by priority, and not uniformly.")

BATCH_SIZE = 32
MOST_SHIFT = 4


def make_network(num_actions: int) -> sequential.Sequential:
    """Returns Nature's network. The last dense layer gives the state's value and the advantages."""

    def dueling(outputs: tf.Tensor) -> tf.Tensor:
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - tf.reduce_mean(advantages, 1, keepdims=True)

    layers = tf_keras.layers
    return sequential.Sequential(
        [
            layers.Rescaling(1 / 255),
            layers.Permute([2, 3, 1]),
            layers.Conv2D(32, 8, 4, activation="relu"),
            layers.Conv2D(64, 4, 2, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(512, "relu"),
            layers.Dense(1 + num_actions),
            layers.Lambda(dueling),
        ]
    )


def augmented(stacks: tf.Tensor) -> tf.Tensor:
    """Shifts each of `[B, 4, 84, 84]` stacks, repeating its edge, and scales its intensity."""
    rows = stacks.shape[0]
    for axis in 2, 3:
        size = stacks.shape[axis]
        shifts = tf.random.uniform([rows, 1], -MOST_SHIFT, MOST_SHIFT + 1, tf.int32)
        sources = tf.clip_by_value(tf.range(size) + shifts, 0, size - 1)
        stacks = tf.gather(stacks, sources, axis=axis, batch_dims=1)
    factors = 1 + 0.05 * tf.clip_by_value(tf.random.normal([rows, 1, 1, 1]), -2, 2)
    return tf.saturate_cast(tf.round(factors * tf.cast(stacks, tf.float32)), tf.uint8)


def augment(_replay: Any, batch: tfper.Transitions, _info: tfper.SampleInfo) -> tfper.Transitions:
    for frame in batch.frame, batch.next_frame:
        frame["observation"] = augmented(frame["observation"])
    return batch


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(experiment.SEED.value)
    envs = atari.record(alpha=0.6 if PRIORITIES.value else 0.0)
    time_step_spec, action_spec = tfper.agent_specs(envs)

    updates = common.create_variable("updates")
    exploration = tf_keras.optimizers.schedules.PolynomialDecay(1.0, 5_000, 0.01)
    agent = DqnAgent(
        time_step_spec,
        action_spec,
        make_network(int(action_spec.maximum) + 1),
        tf_keras.optimizers.Adam(1e-4, epsilon=1.5e-4),
        epsilon_greedy=lambda: exploration(updates),
        gamma=0.99,
        target_update_period=1,
        train_step_counter=updates,
    )
    agent.initialize()
    run = atari.make_run("drq-prioritized" if PRIORITIES.value else "drq", agent, envs)

    train = tfper.make_train_step(
        agent, envs.replay, BATCH_SIZE, n_step=10, transform=augment, min_frames=atari.WARM_UP.value
    )
    act = tfper.make_act(agent.collect_policy, train=train)
    print(act)

    observation, _info = envs.reset(seed=run.seed)
    for _step in run.steps(act):
        observation, *_rest = envs.step(act(observation))


if __name__ == "__main__":
    app.run(main)
