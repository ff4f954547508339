"""`DqnAgent` and `DdqnAgent` apply the weights, and report their errors, by themselves."""

from typing import Any

import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DdqnAgent, DqnAgent
from tf_agents.agents.tf_agent import LossInfo, TFAgent

from tfper._agents import experiences, private
from tfper._agents.trainers.td_loss import TdLoss
from tfper._agents.trainers.trainer import Result, Trainer
from tfper._types import Nest


class DqnTrainer(Trainer):
    parent = DqnAgent
    stock_agents = DqnAgent, DdqnAgent

    def __init__(self, agent: TFAgent, needs_errors: bool) -> None:
        super().__init__(agent, needs_errors)
        self._td_loss = TdLoss(agent, DqnAgent, private.LOSS)

    def train(self, experience: Nest, weights: tf.Tensor) -> Result:
        with self._td_loss.installed() as calls:
            loss_info = self.call_train(experience, weights)
        self._td_loss.check(calls, loss_info)

        errors = getattr(loss_info.extra, "td_error", None)
        if self.needs_errors and not tf.is_tensor(errors):
            raise ValueError(
                f"This {self.name} does not report its errors as loss_info.extra.td_error. Pass an "
                "error_fn that returns one for each row."
            )
        return Result(loss_info, errors)

    def converted(self, experience: Nest) -> Nest:
        """The agent's own conversion of a window has a loop, at which a GPU's host would wait."""
        if type(self.agent) in self.stock_agents and self.agent.train_sequence_length:
            return experiences.as_transition(experience, private.gamma(self.agent))
        return experience

    def loss(self, experience: Nest, weights: tf.Tensor | None) -> LossInfo:
        with self._td_loss.installed():
            return self.call_loss(experience, weights, **scales_of(self.agent))


def scales_of(agent: TFAgent) -> dict[str, Any]:
    """Returns the arguments that a DQN's `train` gives to its loss. Their defaults are 1."""
    return {"gamma": private.gamma(agent), "reward_scale_factor": private.reward_scale(agent)}
