"""Trains DQN on CartPole with environment, policy, buffer and agent in one XLA loop."""

import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import cartpole
import dqn
import report
import tensorflow as tf
import tf_keras
from absl import app, flags

import tfper

STEPS = flags.DEFINE_integer("steps", 100_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 5_000, "Training steps between scores.", lower_bound=1)
ENVIRONMENTS = flags.DEFINE_integer("environments", 4, "Environments stepped side by side.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Transitions in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environments and the buffer.")
CURVE = flags.DEFINE_string("curve", "dqn_xla.png", "Where to save the learning curve.")


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(SEED.value)
    env = cartpole.CartPole(ENVIRONMENTS.value, SEED.value)
    model = dqn.Dqn(env.time_step_spec(), env.action_spec(), STEPS.value)
    agent = model.agent
    buffer = tfper.TFPrioritizedReplayBuffer(
        agent.collect_data_spec,
        env.batch_size,
        max_length=100_000,
        windows="transitions",
        beta=model.beta,
    )
    train_step = tfper.make_train_step(agent, buffer, BATCH_SIZE.value)

    @tf.function(jit_compile=True)
    def train(steps: tf.Tensor) -> None:
        for _ in tf.range(steps):
            buffer.add_batch(dqn.play_step(env, agent.collect_policy))
            train_step()

    for _step in range(1000 // env.batch_size + 1):
        buffer.add_batch(dqn.play_step(env, agent.collect_policy))

    for steps in report.rounds(model.act, STEPS.value, ROUND.value, CURVE.value):
        train(tf.constant(len(steps)))


if __name__ == "__main__":
    app.run(main)
