"""SAC, TD3 and DDPG report no errors, but show their targets to their `td_errors_loss_fn`."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar

import tensorflow as tf
from tf_agents.agents.ddpg.ddpg_agent import DdpgAgent
from tf_agents.agents.sac.sac_agent import SacAgent
from tf_agents.agents.td3.td3_agent import Td3Agent, Td3Info
from tf_agents.agents.tf_agent import LossInfo, TFAgent

from tfper._agents import experiences, private
from tfper._agents.trainers.td_loss import Call, TdLoss
from tfper._agents.trainers.trainer import Result, Trainer
from tfper._python.overrides import Function, overriding
from tfper._types import Nest


class _ActorCriticTrainer(Trainer, abc.ABC):
    """The error is the mean, over the critics, of the distance from the TD target."""

    num_critics: ClassVar[int]

    def __init__(self, agent: TFAgent, needs_errors: bool) -> None:
        super().__init__(agent, needs_errors)
        self._td_loss = TdLoss(agent, self.parent, "critic_loss")

    def train(self, experience: Nest, weights: tf.Tensor) -> Result:
        with self._td_loss.installed(self._last_frames(experience)) as calls, self.mended():
            loss_info = self.call_train(experience, weights)
        self._td_loss.check(calls, loss_info)
        return Result(loss_info, self._errors(calls.of_td_loss) if self.needs_errors else None)

    def loss(self, experience: Nest, weights: tf.Tensor | None) -> LossInfo:
        with self._td_loss.installed(self._last_frames(experience)), self.mended():
            return self.call_loss(experience, weights)

    @abc.abstractmethod
    def mended(self) -> contextlib.AbstractContextManager[None]:
        """Overrides what this kind of agent gets wrong."""

    def _last_frames(self, experience: Nest) -> tf.Tensor | None:
        """Unlike DQN, a recurrent agent of these kinds would learn from `LAST` frames too."""
        if self.agent.train_sequence_length:
            return None
        return experiences.as_transition(experience).time_step.is_last()

    def _errors(self, calls: list[Call]) -> tf.Tensor:
        if len(calls) != self.num_critics or any(x.targets is not calls[0].targets for x in calls):
            raise ValueError(
                f"tfper finds the errors of a {self.parent.__name__} in the calls of its "
                "td_errors_loss_fn, which must be one for each critic, with the same targets. "
                f"This {self.name} made {len(calls)}. Pass an error_fn that returns the errors."
            )
        return tf.add_n([tf.abs(x.targets - x.predictions) for x in calls]) / len(calls)


class _TwinCriticTrainer(_ActorCriticTrainer):
    """These agents take their critics' variables in the order of a set, which differs between runs.

    Keras' newer optimizers save their slots by position, so that order must be fixed.
    """

    num_critics = 2

    def mended(self) -> contextlib.AbstractContextManager[None]:
        return overriding(self.parent, private.APPLY_GRADIENTS, self._in_order)

    def build_optimizers(self) -> None:
        variables = self._critic_variables()
        optimizer = private.critic_optimizer(self.agent)
        if variables and hasattr(optimizer, "build"):
            strategy = getattr(variables[0], "distribute_strategy", tf.distribute.get_strategy())
            with strategy.scope():
                optimizer.build(variables)

    def _in_order(self, apply_gradients: Function) -> Function:
        places = {id(variable): i for i, variable in enumerate(self._critic_variables())}

        def call(
            agent: TFAgent,
            gradients: Sequence[tf.Tensor],
            variables: Sequence[tf.Variable],
            optimizer: Any,
        ) -> Any:
            order = sorted(range(len(variables)), key=lambda i: places.get(id(variables[i]), -1))
            gradients = [gradients[i] for i in order]
            variables = [variables[i] for i in order]
            return apply_gradients(agent, gradients, variables, optimizer)

        return call

    def _critic_variables(self) -> list[tf.Variable]:
        both = [x for net in private.twin_critics(self.agent) for x in net.trainable_variables]
        return list({id(variable): variable for variable in both}.values())


class SacTrainer(_TwinCriticTrainer):
    parent = SacAgent
    stock_agents = (SacAgent,)


class Td3Trainer(_TwinCriticTrainer):
    parent = Td3Agent
    stock_agents = (Td3Agent,)

    def call_loss(self, experience: Nest, weights: tf.Tensor | None, **_: Any) -> LossInfo:
        """This agent has no loss but in its train step."""
        now, policy_step, then = private.as_transition(self.agent, experience)
        with self.without_functions():
            critic_loss = self.agent.critic_loss(now, policy_step.action, then, weights)
            actor_loss = self.agent.actor_loss(now, weights)
        return LossInfo(actor_loss + critic_loss, Td3Info(actor_loss, critic_loss))


class DdpgTrainer(_ActorCriticTrainer):
    """Its actor's loss is shaped like the actions, and would get the weights on its last axis."""

    parent = DdpgAgent
    stock_agents = (DdpgAgent,)
    num_critics = 1

    def __init__(self, agent: TFAgent, needs_errors: bool) -> None:
        super().__init__(agent, needs_errors)
        ranks = {spec.shape.rank for spec in tf.nest.flatten(agent.action_spec)}
        if len(ranks) > 1:
            raise ValueError(
                f"{self.name} cannot weigh a nest of actions that differ in rank. Give them all "
                "the same rank, or use Td3Agent."
            )
        self._action_rank = ranks.pop()
        if "actor_loss" in vars(agent) and "actor_loss" not in self.traced_methods():
            raise ValueError(
                f"The actor_loss of this {self.name} was assigned, so tfper cannot tell which "
                "shape of weights it needs. Override it in a subclass."
            )

    def mended(self) -> contextlib.AbstractContextManager[None]:
        """It overrides the class's method, so that a subclass's own still gets `[B]` weights."""
        return overriding(DdpgAgent, "actor_loss", self._with_weights_by_row)

    def _with_weights_by_row(self, actor_loss: Function) -> Function:
        def call(
            agent: TFAgent,
            time_steps: Nest,
            weights: tf.Tensor | None = None,
            training: bool = False,
        ) -> Any:
            if weights is not None and weights.shape.rank == 1:
                weights = tf.reshape(weights, [-1] + [1] * self._action_rank)
            return actor_loss(agent, time_steps, weights, training)

        return call
