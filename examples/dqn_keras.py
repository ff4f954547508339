"""Three-step double DQN on Gymnasium's CartPole-v1, with Keras 3 and no TF-Agents."""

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

STEPS = flags.DEFINE_integer("steps", 40_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 1_000, "Training steps between scores.", lower_bound=1)
ENVIRONMENTS = flags.DEFINE_integer("environments", 4, "Environments stepped side by side.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Transitions in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environments and the buffer.")
CURVE = flags.DEFINE_string("curve", "dqn_keras.png", "Where to save the learning curve.")

WARM_UP, N_STEP, GAMMA, TAU = 250, 3, 0.995, 0.02


def main(_: list[str]) -> None:
    keras.utils.set_random_seed(SEED.value)
    envs = tfper.record(gym.make_vec("CartPole-v1", ENVIRONMENTS.value), max_length=50_000)
    buffer = envs.replay
    agent = double_dqn.for_cartpole(STEPS.value, TAU)
    act = tf.function(agent.act, jit_compile=True)

    @tf.function(jit_compile=True)
    def train_step() -> None:
        batch, info = buffer.sample_transitions(BATCH_SIZE.value, N_STEP, gamma=GAMMA)
        buffer.update_priorities(info.keys, agent.learn(batch, info.weights))

    random = np.random.default_rng(SEED.value)
    observation, _info = envs.reset(seed=SEED.value)

    def play(exploration: float) -> None:
        nonlocal observation
        explore = random.random(envs.num_envs) < exploration
        action = np.where(explore, random.integers(2, size=envs.num_envs), act(observation))
        observation, *_rest = envs.step(action)

    for _step in range(WARM_UP):
        play(exploration=1)
    for steps in report.rounds(act, STEPS.value, ROUND.value, CURVE.value):
        for step in steps:
            play(exploration=max(1 - 10 * step / STEPS.value, 0.05))
            train_step()


if __name__ == "__main__":
    app.run(main)
