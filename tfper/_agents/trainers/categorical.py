"""`CategoricalDqnAgent` ignores weights, and reports no errors. It gets an equal loss that does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tf_agents.agents.categorical_dqn import categorical_dqn_agent
from tf_agents.agents.categorical_dqn.categorical_dqn_agent import CategoricalDqnAgent
from tf_agents.agents.dqn.dqn_agent import DqnLossInfo
from tf_agents.agents.tf_agent import LossInfo, TFAgent
from tf_agents.utils import common

from tfper._agents import experiences, private
from tfper._agents.trainers.dqn import scales_of
from tfper._agents.trainers.trainer import Result, Trainer
from tfper._python.overrides import overriding
from tfper._types import Nest, TensorLike


class CategoricalTrainer(Trainer):
    """The error is the cross-entropy."""

    parent = CategoricalDqnAgent
    stock_agents = (CategoricalDqnAgent,)

    def __init__(self, agent: TFAgent, needs_errors: bool) -> None:
        super().__init__(agent, needs_errors)
        if private.q_network(agent).state_spec:
            raise ValueError(
                f"{self.name} with a recurrent network is not supported. Use DqnAgent."
            )

    def train(self, experience: Nest, weights: tf.Tensor) -> Result:
        spare = None
        if self.needs_errors and self.changed_methods:  # A subclass may not call the parent's loss.
            spare = _cross_entropies(self.agent, experience, False, **scales_of(self.agent))
        with _with_weighted_loss() as errors:
            loss_info = self.call_train(experience, weights)
        return Result(loss_info, errors[0] if len(errors) == 1 else spare)

    def loss(self, experience: Nest, weights: tf.Tensor | None) -> LossInfo:
        with _with_weighted_loss():
            return self.call_loss(experience, weights, **scales_of(self.agent))


@contextlib.contextmanager
def _with_weighted_loss() -> Iterator[list[tf.Tensor]]:
    """Gives the errors of each call of the loss, which a subclass finds as `super()._loss`."""
    errors: list[tf.Tensor] = []

    def loss(*arguments: Any, **keywords: Any) -> LossInfo:
        loss_info = _weighted_loss(*arguments, **keywords)
        errors.append(loss_info.extra.td_error)
        return loss_info

    with overriding(CategoricalDqnAgent, private.LOSS, lambda _: loss):
        yield errors


def _weighted_loss(
    agent: TFAgent,
    experience: Nest,
    td_errors_loss_fn: Any = None,
    gamma: TensorLike = 1.0,
    reward_scale_factor: TensorLike = 1.0,
    weights: tf.Tensor | None = None,
    training: bool = False,
) -> LossInfo:
    entropies = _cross_entropies(agent, experience, training, gamma, reward_scale_factor)
    loss = common.aggregate_losses(entropies, weights, None, private.q_network(agent).losses)
    summaries = {
        "critic_loss": loss.weighted,
        "reg_loss": loss.regularization,
        "total_loss": loss.total_loss,
    }
    common.summarize_scalar_dict(summaries, agent.train_step_counter, "Losses/")
    return LossInfo(loss.total_loss, DqnLossInfo(td_loss=entropies, td_error=entropies))


def _cross_entropies(
    agent: TFAgent,
    experience: Nest,
    training: bool,
    gamma: TensorLike,
    reward_scale_factor: TensorLike,
) -> tf.Tensor:
    """Compares each row's predicted distribution of returns with its projected n-step target."""
    now, policy_step, then = experiences.as_transition(experience, gamma)
    observation = private.network_input(agent, now.observation)
    logits, _ = private.q_network(agent)(observation, step_type=now.step_type, training=training)
    chosen = tf.gather(logits, tf.reshape(policy_step.action, [-1]), batch_dims=1)

    support = private.support(agent)
    returns = reward_scale_factor * then.reward[:, None] + gamma * then.discount[:, None] * support
    following = private.next_distribution(agent, then)
    target = categorical_dqn_agent.project_distribution(returns, following, support)
    return tf.nn.softmax_cross_entropy_with_logits(tf.stop_gradient(target), chosen)
