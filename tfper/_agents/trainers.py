"""How each kind of agent is trained with weights, and where its errors come from.

Only DQN reports an error per example. The others are trained through a shallow copy that shares
their variables and optimizers and has one attribute replaced. The user's agent is never changed.
"""

import copy
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.agents import tf_agent
from tf_agents.agents.categorical_dqn import categorical_dqn_agent
from tf_agents.agents.ddpg import ddpg_agent
from tf_agents.agents.dqn import dqn_agent
from tf_agents.agents.sac import sac_agent
from tf_agents.agents.td3 import td3_agent
from tf_agents.trajectories import trajectory
from tf_agents.utils import common

from tfper._math.weights import sequence_priority

Trainer = Callable[[Any, Any, tf.Tensor], tuple[tf_agent.LossInfo, tf.Tensor]]
"""Maps (agent, experience, weights) to the loss and the unweighted `[B]` or `[B, T-1]` errors."""


def trainer_for(agent: Any) -> Trainer | None:
    if isinstance(agent, categorical_dqn_agent.CategoricalDqnAgent):
        if agent._q_network.state_spec:
            raise ValueError(
                f"{type(agent).__name__} with a recurrent network is not supported. Use DqnAgent, "
                "or a network without state."
            )
        return _train_categorical
    if isinstance(agent, dqn_agent.DqnAgent):
        return _train_dqn
    if isinstance(agent, sac_agent.SacAgent | td3_agent.Td3Agent | ddpg_agent.DdpgAgent):
        return _train_actor_critic
    return None


def per_window(errors: tf.Tensor, experience: Any) -> tf.Tensor:
    """Reduces a recurrent agent's errors to one per window, leaving out boundary frames."""
    if errors.shape.rank == 1:
        return errors
    return sequence_priority(errors, ~experience.is_boundary()[:, :-1])


def _train_dqn(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[Any, tf.Tensor]:
    loss_info = agent.train(experience, weights=weights)
    return loss_info, loss_info.extra.td_error


def _train_actor_critic(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """The error is the mean, over the critics, of the distance from the TD target."""
    distances = []

    def recording_loss(targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        distances.append(tf.abs(targets - predictions))
        return agent._td_errors_loss_fn(targets, predictions)

    loss_info = _replace(agent, _td_errors_loss_fn=recording_loss)._train(experience, weights)
    return loss_info, tf.add_n(distances) / len(distances)


def _train_categorical(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """The error is the cross-entropy. The agent's own loss ignores weights, so it is replaced."""

    def weighted_loss(experience: Any, **_: Any) -> tf_agent.LossInfo:
        entropies = _cross_entropies(agent, experience)
        loss = common.aggregate_losses(
            entropies, sample_weight=weights, regularization_loss=agent._q_network.losses
        )
        summaries = {
            "critic_loss": loss.weighted,
            "reg_loss": loss.regularization,
            "total_loss": loss.total_loss,
        }
        common.summarize_scalar_dict(summaries, agent.train_step_counter, "Losses/")
        return tf_agent.LossInfo(loss.total_loss, dqn_agent.DqnLossInfo(entropies, entropies))

    loss_info = _replace(agent, _loss=weighted_loss)._train(experience, weights)
    return loss_info, loss_info.extra.td_error


def _cross_entropies(agent: Any, experience: Any) -> tf.Tensor:
    """Compares each row's predicted distribution of returns with its projected n-step target."""
    now, policy_step, then = trajectory.to_n_step_transition(experience, agent._gamma)
    observation = now.observation
    if agent._observation_and_action_constraint_splitter:
        observation, _ = agent._observation_and_action_constraint_splitter(observation)
    logits, _ = agent._q_network(observation, step_type=now.step_type, training=True)
    chosen = tf.gather(logits, tf.reshape(policy_step.action, [-1]), batch_dims=1)
    returns = (
        agent._reward_scale_factor * then.reward[:, None]
        + agent._gamma * then.discount[:, None] * agent._support
    )
    target = categorical_dqn_agent.project_distribution(
        returns, agent._next_q_distribution(then), agent._support
    )
    return tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(target), chosen)


def _replace(agent: Any, **attributes: Any) -> Any:
    twin = copy.copy(agent)
    vars(twin).update(attributes)
    return twin
