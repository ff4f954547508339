"""TF-Agents' SAC on a MuJoCo task of Gymnasium, with Stable-Baselines3's sizes and rates."""

import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import experiment
import gymnasium as gym
import tf_keras
from absl import app, flags
from tf_agents.agents import SacAgent
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.policies.greedy_policy import GreedyPolicy
from tf_agents.utils import common

import tfper

ENV = flags.DEFINE_string("env", "HalfCheetah-v5", "An environment with continuous actions.")
PRIORITIES = flags.DEFINE_bool("priorities", True, "With --nopriorities, draws are uniform.")
N_STEP = flags.DEFINE_integer("n_step", 1, "The steps of a return.", lower_bound=1)
WARM_UP = flags.DEFINE_integer("warm_up", 10_000, "Random steps before training.", lower_bound=1)

BATCH_SIZE = 256
CAPACITY = 1_000_000
LEARNING_RATE = 3e-4
WIDTHS = 256, 256


def make_agent(envs: gym.vector.VectorEnv) -> SacAgent:
    time_step_spec, action_spec = tfper.agent_specs(envs)
    actor = ActorDistributionNetwork(
        time_step_spec.observation,
        action_spec,
        fc_layer_params=WIDTHS,
        continuous_projection_net=TanhNormalProjectionNetwork,
    )
    critic = CriticNetwork((time_step_spec.observation, action_spec), joint_fc_layer_params=WIDTHS)
    agent = SacAgent(
        time_step_spec,
        action_spec,
        critic_network=critic,
        actor_network=actor,
        actor_optimizer=tf_keras.optimizers.Adam(LEARNING_RATE),
        critic_optimizer=tf_keras.optimizers.Adam(LEARNING_RATE),
        alpha_optimizer=tf_keras.optimizers.Adam(LEARNING_RATE),
        target_entropy=-float(action_spec.shape.num_elements()),  # The default is half of this.
        target_update_tau=0.005,
        gamma=0.99,
        train_step_counter=common.create_variable("updates"),
    )
    agent.initialize()
    return agent


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(experiment.SEED.value)
    alpha = 0.6 if PRIORITIES.value else 0.0
    envs = tfper.record(gym.make_vec(ENV.value), max_length=CAPACITY, chunk=16, alpha=alpha)
    agent = make_agent(envs)

    draws = "prioritized" if PRIORITIES.value else "uniform"
    name = f"sac-{draws}-{N_STEP.value}step-{ENV.value}"
    # SAC's own policy draws its actions at random.
    run = experiment.Run(name, agent, envs, GreedyPolicy(agent.policy), gym.make_vec(ENV.value))

    train = tfper.make_train_step(agent, envs.replay, BATCH_SIZE, n_step=N_STEP.value)
    act = tfper.make_act(agent.collect_policy, train=train)
    print(act)

    observation, _info = envs.reset(seed=run.seed)
    envs.action_space.seed(run.seed)
    for step in run.steps(act):
        action = envs.action_space.sample() if step <= WARM_UP.value else act(observation)
        observation, *_rest = envs.step(action)


if __name__ == "__main__":
    app.run(main)
