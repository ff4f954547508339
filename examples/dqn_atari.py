"""Three-step double DQN from TF-Agents on Pong from ale-py. Each 84x84 image is stored once."""

import os
import time

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import gymnasium as gym
import numpy as np
import tf_keras
from absl import app, flags
from ale_py.vector_env import AtariVectorEnv
from tf_agents.agents.dqn import dqn_agent
from tf_agents.networks import sequential
from tf_agents.utils import common

import tfper

GAME = flags.DEFINE_string("game", "pong", "The name of a ROM that ale-py ships.")
STEPS = flags.DEFINE_integer("steps", 1_000_000, "Steps of the environments.", lower_bound=1)
WARM_UP = flags.DEFINE_integer("warm_up", 20_000, "Frames before training starts.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 2_000, "Steps between reports.", lower_bound=1)
ENVIRONMENTS = flags.DEFINE_integer("environments", 4, "Environments stepped side by side.")
TRAIN_EVERY = flags.DEFINE_integer("train_every", 1, "Steps for each update.", lower_bound=1)
CAPACITY = flags.DEFINE_integer("capacity", 200_000, "Frames in the buffer, at 7 KB each.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Transitions in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environments and the buffer.")

EXPLORATION_UPDATES = 25_000


def make_network(actions: int) -> sequential.Sequential:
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
            layers.Dense(actions),
        ]
    )


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(SEED.value)
    decay = tf_keras.optimizers.schedules.PolynomialDecay
    exploration = decay(1.0, EXPLORATION_UPDATES, 0.01)
    beta = decay(0.4, max(STEPS.value // TRAIN_EVERY.value, 1), 1.0)
    updates = common.create_variable("train_step")

    pong = AtariVectorEnv(GAME.value, ENVIRONMENTS.value)
    games = gym.wrappers.vector.RecordEpisodeStatistics(pong, 20)
    envs = tfper.record(
        games,
        max_length=CAPACITY.value // games.num_envs,
        chunk=32,
        # ale-py stacks on the first axis, and puts zeros before an episode's first image.
        frame_stack=tfper.FrameStack(4, axis=0, padding="zero"),
        beta=lambda: beta(updates),
    )
    time_step_spec, action_spec = tfper.agent_specs(envs)
    agent = dqn_agent.DdqnAgent(
        time_step_spec,
        action_spec,
        make_network(int(action_spec.maximum) + 1),
        tf_keras.optimizers.Adam(1e-4, epsilon=1.5e-4),
        epsilon_greedy=lambda: exploration(updates),
        n_step_update=3,
        gamma=0.99,
        target_update_period=1_000,
        train_step_counter=updates,
    )
    agent.initialize()
    train = tfper.make_train_step(agent, envs.replay, BATCH_SIZE.value, min_frames=WARM_UP.value)
    act = tfper.make_act(agent.collect_policy, train=train, train_every=TRAIN_EVERY.value)
    print(act)

    observation, _info = envs.reset(seed=SEED.value)
    round_start = time.perf_counter()
    for step in range(1, STEPS.value + 1):
        observation, *_rest = envs.step(act(observation))
        if step % ROUND.value == 0:
            milliseconds = (time.perf_counter() - round_start) / ROUND.value * 1000
            stats = envs.replay.stats()
            loss = act.loss_info.loss if act.loss_info else 0.0
            score = f"{np.mean(games.return_queue):.1f}" if games.return_queue else "none yet"
            print(
                f"Step {step}: {milliseconds:.1f} ms a step, loss {loss:.4f}, "
                f"{stats.frames} frames in {int(stats.bytes_held) / 1e6:.0f} MB, "
                f"mean of the latest returns {score}",
                flush=True,
            )
            round_start = time.perf_counter()


if __name__ == "__main__":
    app.run(main)
