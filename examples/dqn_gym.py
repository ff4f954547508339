"""A TF-Agents DQN on Gymnasium's CartPole-v1, without a driver. It is the fastest way there."""

import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import dqn
import gymnasium as gym
import report
import tf_keras
from absl import app, flags

import tfper

STEPS = flags.DEFINE_integer("steps", 60_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 2_000, "Training steps between scores.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Transitions in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environment and the buffer.")
CURVE = flags.DEFINE_string("curve", "dqn_gym.png", "Where to save the learning curve.")


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(SEED.value)
    games = gym.make_vec("CartPole-v1", 4)
    time_step_spec, action_spec = tfper.agent_specs(games)
    model = dqn.Dqn(time_step_spec, action_spec, STEPS.value)
    envs = tfper.record(games, 25_000, chunk=32, beta=model.beta)
    agent = model.agent
    train = tfper.make_train_step(agent, envs.replay, BATCH_SIZE.value, min_frames=1000)
    train_and_act = tfper.make_act(agent.collect_policy, train=train)

    observation, _info = envs.reset(seed=SEED.value)
    for steps in report.rounds(tfper.make_act(agent.policy), STEPS.value, ROUND.value, CURVE.value):
        for _step in steps:
            observation, *_rest = envs.step(train_and_act(observation))


if __name__ == "__main__":
    app.run(main)
