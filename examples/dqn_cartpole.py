"""The usual TF-Agents DQN program on Gym's CartPole-v1. The lines marked "tfper" have changed."""

import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import dqn
import report
import tf_keras
from absl import app, flags
from tf_agents.drivers import dynamic_step_driver
from tf_agents.environments import tf_py_environment
from tf_agents.utils import common

import tfper

STEPS = flags.DEFINE_integer("steps", 60_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 2_000, "Training steps between scores.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Transitions in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environment and the buffer.")
CURVE = flags.DEFINE_string("curve", "dqn_cartpole.png", "Where to save the learning curve.")


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(SEED.value)
    env = tf_py_environment.TFPyEnvironment(dqn.load_cartpole(SEED.value))
    model = dqn.Dqn(env.time_step_spec(), env.action_spec(), STEPS.value)
    agent = model.agent

    # tfper: in place of TFUniformReplayBuffer.
    buffer = tfper.TFPrioritizedReplayBuffer(
        agent.collect_data_spec, env.batch_size, 100_000, windows="transitions", beta=model.beta
    )
    # tfper: in place of a dataset and agent.train.
    train_step = tfper.make_train_step(agent, buffer, BATCH_SIZE.value, jit_compile="auto")

    driver = dynamic_step_driver.DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch])
    collect_step = common.function(driver.run)
    while buffer.num_frames() < 1000:
        collect_step()

    for steps in report.rounds(model.act, STEPS.value, ROUND.value, CURVE.value):
        for _step in steps:
            collect_step()
            train_step()


if __name__ == "__main__":
    app.run(main)
