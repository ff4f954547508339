"""How each kind of agent is trained with weights, and where its errors come from.

Only DQN reports an error per example. The others are trained through a copy that gives theirs away.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.agents import tf_agent
from tf_agents.agents.categorical_dqn.categorical_dqn_agent import CategoricalDqnAgent
from tf_agents.agents.ddpg.ddpg_agent import DdpgAgent
from tf_agents.agents.dqn.dqn_agent import DdqnAgent, DqnAgent
from tf_agents.agents.sac.sac_agent import SacAgent
from tf_agents.agents.td3.td3_agent import Td3Agent, Td3Info

from tfper._agents import categorical, experiences
from tfper._agents.weighted_training import copy_of, train

Trainer = Callable[[Any, Any, tf.Tensor], tuple[tf_agent.LossInfo, tf.Tensor | None]]
"""Maps (agent, experience, weights) to the loss and the unweighted `[B]` or `[B, T-1]` errors."""


def trainer_for(agent: Any, applies_weights: bool) -> Trainer:
    """Returns the trainer of the agent's kind. A subclass with its own loss needs the flag."""
    parent = next((kind for kind in _TRAINERS if isinstance(agent, kind)), None)
    if parent is None:
        return lambda agent, experience, weights: (train(agent, agent, experience, weights), None)
    name = type(agent).__name__
    if parent is CategoricalDqnAgent and agent._q_network.state_spec:
        raise ValueError(f"{name} with a recurrent network is not supported. Use DqnAgent.")
    if parent is DdpgAgent and len(_action_ranks(agent)) > 1:
        raise ValueError(
            f"{name} cannot weigh a nest of actions that differ in rank. Give them all the same "
            "rank, or use Td3Agent."
        )
    methods = [method for method in dir(parent) if method.endswith(("loss", "train"))]
    changed = [x for x in methods if getattr(type(agent), x) is not getattr(parent, x)]
    if changed and not applies_weights:
        raise ValueError(
            f"{name} changes {', '.join(changed)} of {parent.__name__}, so it may ignore the "
            'weights. If its loss applies them, pass error_fn="parent" for the errors of '
            f"{parent.__name__}, or an error_fn of your own."
        )
    if parent in (SacAgent, Td3Agent):
        _build_critic_optimizer(agent)
    return _TRAINERS[parent]


def is_supported(agent: Any) -> bool:
    return isinstance(agent, tuple(_TRAINERS))


def counts_one_step(agent: Any) -> bool:
    """Whether training is known to add exactly 1 to the agent's step counter."""
    own = type(agent)
    return any(own._train is kind._train and own.train is kind.train for kind in _TRAINERS)


def is_stock(agent: Any) -> bool:
    """Whether the agent is one of TF-Agents' six, and its optimizers are Keras' own."""
    optimizers = [value for name, value in vars(agent).items() if name.endswith("optimizer")]
    packages = {type(optimizer).__module__.split(".")[0] for optimizer in optimizers}
    return type(agent) in (*_TRAINERS, DdqnAgent) and packages <= {"keras", "tf_keras"}


def weighted_loss(agent: Any, experience: Any, weights: tf.Tensor | None) -> tf_agent.LossInfo:
    """Returns the loss without training."""
    if isinstance(agent, CategoricalDqnAgent):
        agent = copy_of(agent, categorical.with_weights(agent.__class__))
    if isinstance(agent, DdpgAgent):
        agent = _with_weights_by_row(agent)
    if isinstance(agent, Td3Agent):  # It has no loss but in its train step.
        now, policy_step, then = agent._as_transition(experience)
        critic_loss = agent.critic_loss(now, policy_step.action, then, weights)
        actor_loss = agent.actor_loss(now, weights)
        return tf_agent.LossInfo(actor_loss + critic_loss, Td3Info(actor_loss, critic_loss))
    names = ("gamma", "reward_scale_factor") if isinstance(agent, DqnAgent) else ()  # They'd be 1.
    return agent.loss(experience, weights=weights, **{n: getattr(agent, f"_{n}") for n in names})


def _train_dqn(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[Any, tf.Tensor]:
    if type(agent) in (DqnAgent, DdqnAgent) and agent.train_sequence_length:
        experience = experiences.as_transition(experience, agent._gamma)
    loss_info = train(agent, agent, experience, weights)
    return loss_info, loss_info.extra.td_error


def _train_categorical(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """The error is the cross-entropy, which a subclass's own loss may not report."""
    has_own_loss = type(agent)._loss is not CategoricalDqnAgent._loss
    errors = categorical.cross_entropies(agent, experience, False) if has_own_loss else None
    twin = copy_of(agent, categorical.with_weights(agent.__class__))
    loss_info = train(agent, twin, experience, weights)
    return loss_info, errors if has_own_loss else loss_info.extra.td_error


def _train_actor_critic(agent: Any, experience: Any, weights: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """The error is the mean, over the critics, of the distance from the TD target."""
    distances = []

    def recording_loss(targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        distances.append(tf.abs(targets - predictions))
        losses = agent._td_errors_loss_fn(targets, predictions)
        if losses.shape.rank != 2:
            return losses
        # Unlike DQN, a recurrent agent of these kinds would learn from `LAST` frames too.
        is_last = experiences.as_transition(experience).time_step.is_last()
        return tf.where(is_last, tf.zeros_like(losses), losses)

    def apply_in_order(gradients: Any, variables: Any, optimizer: Any) -> Any:
        order = {id(variable): i for i, variable in enumerate(_critic_variables(agent))}
        pairs = sorted(zip(gradients, variables, strict=True), key=lambda x: order.get(id(x[1]), 0))
        return agent._apply_gradients(*map(list, zip(*pairs, strict=True)), optimizer)

    if isinstance(agent, DdpgAgent):
        twin = _with_weights_by_row(agent)
    else:
        twin = copy_of(agent, _apply_gradients=apply_in_order)
    loss_info = train(agent, copy_of(twin, _td_errors_loss_fn=recording_loss), experience, weights)
    if not distances:
        raise ValueError(
            f"This {type(agent).__name__} never called its td_errors_loss_fn, which gives the "
            "errors away. Call it in the critic's loss."
        )
    return loss_info, tf.add_n(distances) / len(distances)


def _critic_variables(agent: Any) -> list[tf.Variable]:
    """SAC and TD3 take these in the order of a set, which differs from run to run."""
    both = agent._critic_network_1.trainable_variables + agent._critic_network_2.trainable_variables
    return list({id(variable): variable for variable in both}.values())


def _build_critic_optimizer(agent: Any) -> None:
    """Keras' newer optimizers save their slots by position, so their order must be fixed."""
    variables = _critic_variables(agent)
    if variables and hasattr(agent._critic_optimizer, "build"):
        strategy = getattr(variables[0], "distribute_strategy", tf.distribute.get_strategy())
        with tf.init_scope(), strategy.scope():
            agent._critic_optimizer.build(variables)


def _with_weights_by_row(agent: Any) -> Any:
    """Returns a DDPG agent whose actor's loss applies `[B]` weights along the batch axis.

    That loss is shaped like the actions, and the agent would broadcast them along its last axis.
    """

    def actor_loss(time_steps: Any, weights: tf.Tensor, **keywords: Any) -> tf.Tensor:
        (rank,) = _action_ranks(agent)
        return agent.actor_loss(time_steps, tf.reshape(weights, [-1] + [1] * rank), **keywords)

    return copy_of(agent, actor_loss=actor_loss)


def _action_ranks(agent: Any) -> set[int]:
    return {spec.shape.rank for spec in tf.nest.flatten(agent.action_spec)}


_TRAINERS: dict[Any, Trainer] = {  # A subclass stands before its parent.
    CategoricalDqnAgent: _train_categorical,
    DqnAgent: _train_dqn,
    **dict.fromkeys([SacAgent, Td3Agent, DdpgAgent], _train_actor_critic),
}
