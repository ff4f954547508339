"""A class for each kind of agent, which trains it with weights and finds each row's error."""

from tf_agents.agents.tf_agent import TFAgent

from tfper._agents.trainers.actor_critic import DdpgTrainer, SacTrainer, Td3Trainer
from tfper._agents.trainers.categorical import CategoricalTrainer
from tfper._agents.trainers.dqn import DqnTrainer
from tfper._agents.trainers.trainer import Trainer

# The trainer of a subclass stands before that of its parent.
_TRAINERS = CategoricalTrainer, DqnTrainer, SacTrainer, Td3Trainer, DdpgTrainer


def class_for(agent: TFAgent) -> type[Trainer]:
    return next((kind for kind in _TRAINERS if isinstance(agent, kind.parent)), Trainer)


def is_supported(agent: TFAgent) -> bool:
    """Whether tfper knows where the agent's errors come from."""
    return class_for(agent) is not Trainer
