"""All that tfper takes from the private interfaces of TF-Agents.

Another version may rename any of this, which is why `_agents/__init__.py` checks the version.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.agents import data_converter
from tf_agents.agents.tf_agent import TFAgent
from tf_agents.networks.network import Network
from tf_agents.policies.gaussian_policy import GaussianPolicy
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.train.interval_trigger import IntervalTrigger
from tf_agents.train.learner import Learner
from tf_agents.trajectories import TimeStep, Transition
from tf_agents.utils.common import OUProcess

from tfper._types import Nest, TensorLike

is_transition_like = data_converter._is_transition_like
as_named_transition = data_converter._as_tfa_transition

# The names of an agent's functions, for `overrides.overriding` and `getattr`.
TRAIN = "_train"
LOSS = "_loss"
BOUND_TRAIN = "_train_fn"
BOUND_LOSS = "_loss_fn"
"""`train` and `loss` call these two, which the constructor has bound to the two above."""
TD_LOSS = "_td_errors_loss_fn"
APPLY_GRADIENTS = "_apply_gradients"


# Agents


def uses_bound_functions(agent: TFAgent) -> bool:
    return agent._enable_functions


def gamma(agent: TFAgent) -> TensorLike | None:
    """Returns None for an agent that has none."""
    return getattr(agent, "_gamma", None)


def reward_scale(agent: TFAgent) -> TensorLike:
    return agent._reward_scale_factor


def as_transition(agent: TFAgent, experience: Nest) -> Transition:
    return agent._as_transition(experience)


def q_network(agent: TFAgent) -> Network:
    return agent._q_network


def network_input(agent: TFAgent, observation: Nest) -> Nest:
    """Returns a DQN's observation without its action mask."""
    split = agent._observation_and_action_constraint_splitter
    return split(observation)[0] if split else observation


def support(agent: TFAgent) -> tf.Tensor:
    return agent._support


def next_distribution(agent: TFAgent, time_steps: TimeStep) -> tf.Tensor:
    return agent._next_q_distribution(time_steps)


def twin_critics(agent: TFAgent) -> tuple[Network, Network]:
    return agent._critic_network_1, agent._critic_network_2


def critic_optimizer(agent: TFAgent) -> Any:
    return agent._critic_optimizer


# Policies


def noise_distributions(gaussian_policy: GaussianPolicy) -> list[Any]:
    return tf.nest.flatten(gaussian_policy._noise_distribution)


class OuSettings(NamedTuple):
    state: tf.Variable
    damping: float
    stddev: TensorLike


def ou_settings(process: OUProcess) -> OuSettings:
    return OuSettings(process._x, process._damping, process._stddev)


# The uniform buffer


class UniformContents(NamedTuple):
    batch_size: int
    max_length: int
    last_id: tf.Variable
    read_rows: Callable[[tf.Tensor], Nest]


def uniform_contents(buffer: TFUniformReplayBuffer) -> UniformContents:
    return UniformContents(
        batch_size=int(buffer._batch_size),
        max_length=int(buffer._max_length),
        last_id=buffer._last_id,
        read_rows=buffer._data_table.read,
    )


UNIFORM_TABLE = "_data_table"
"""The name under which a checkpoint holds a uniform buffer's frames."""


# The learner


def go_without_dataset(learner: Learner) -> None:
    learner._experience_iterator = None


def run_options(learner: Learner) -> tf.distribute.RunOptions | None:
    return learner._strategy_run_options


def interval_of(trigger: IntervalTrigger) -> int:
    return trigger._interval
