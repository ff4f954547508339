"""Subclasses of TF-Agents' agents, of the kinds that papers and public projects have."""

import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.agents import CategoricalDqnAgent, DdpgAgent, DqnAgent, SacAgent, Td3Agent
from tf_agents.agents.ddpg import actor_network, critic_network
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.networks import categorical_q_network, q_network
from tf_agents.specs import tensor_spec
from tf_agents.utils import common

import tfper
from tests.support import agents
from tests.support.agents import CHOICE, TIME_STEP
from tests.support.buffers import MID

FORCES = tensor_spec.BoundedTensorSpec([2], tf.float32, -1, 1)


class Munchausen(DqnAgent):
    """Vieillard et al., 2020. It adds to the rewards, and leaves the rest to its parent."""

    def _loss(self, experience, **keywords):
        values, _ = self._target_q_network(experience.observation[:, 0])
        bonus = tf.gather(tf.nn.log_softmax(values), experience.action[:, 0], batch_dims=1)
        rewards = experience.reward + 0.1 * tf.stop_gradient(bonus)[:, None]
        return super()._loss(experience._replace(reward=rewards), **keywords)


class Conservative(DdqnAgent):
    """The penalty of CQL, for discrete actions."""

    def _loss(self, experience, weights=None, **keywords):
        loss_info = super()._loss(experience, weights=weights, **keywords)
        values, _ = self._q_network(experience.observation[:, 0])
        taken = tf.gather(values, experience.action[:, 0], batch_dims=1)
        penalty = tf.reduce_mean(weights * (tf.reduce_logsumexp(values, 1) - taken))
        return loss_info._replace(loss=loss_info.loss + penalty)


class Mellowmax(DqnAgent):
    def _compute_next_q_values(self, next_time_steps, info):
        values, _ = self._target_q_network(next_time_steps.observation)
        return tf.reduce_logsumexp(5 * values, 1) / 5


class WarmingUp(DqnAgent):
    """It reads its optimizer's count."""

    def _loss(self, *arguments, **keywords):
        loss_info = super()._loss(*arguments, **keywords)
        share = tf.cast(self._optimizer.iterations + 1, tf.float32) / 4
        return loss_info._replace(loss=share * loss_info.loss)


class TracedAndShrinking(DqnAgent):
    """Its train step is a `tf.function`, which needs AutoGraph."""

    @tf.function
    def _train(self, experience, weights):
        loss_info = super()._train(experience, weights)
        if self.train_step_counter % 2 == 0:
            for variable in self._q_network.trainable_variables:
                variable.assign(0.8 * variable)
        return loss_info


class Centering(DqnAgent):
    """It subtracts a running mean from the rewards, which it keeps in Python."""

    mean = None

    def _train(self, experience, weights):
        mean = tf.reduce_mean(experience.reward)
        self.mean = mean if self.mean is None else 0.9 * self.mean + 0.1 * mean
        return super()._train(experience._replace(reward=experience.reward - self.mean), weights)


class WithOwnTargetUpdate(DqnAgent):
    """Its hook takes no arguments, as a schedule does, and needs AutoGraph."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._update_target = self.copy_to_target

    def copy_to_target(self):
        if self.train_step_counter % 2 == 0:
            pairs = zip(self._target_q_network.variables, self._q_network.variables, strict=True)
            for target, source in pairs:
                target.assign(source)


class DoubleCategorical(CategoricalDqnAgent):
    """Rainbow's choice of the next action."""

    def _next_q_distribution(self, next_time_steps):
        logits, _ = self._target_q_network(next_time_steps.observation)
        chosen = self.policy.action(next_time_steps).action
        return tf.gather(tf.nn.softmax(logits), chosen, batch_dims=1)


class Counting:
    """Every second update is scaled down, by a count that Python keeps."""

    updates = 0

    def _train(self, experience, weights):
        self.updates += 1
        scale = 0.5 if self.updates % 2 else 1.0
        return super()._train(experience._replace(reward=scale * experience.reward), weights)


class CountingCategorical(Counting, CategoricalDqnAgent):
    pass


class CountingTd3(Counting, Td3Agent):
    pass


class SacWithoutNoise(SacAgent):
    """So that all ways to run it agree."""

    def _actions_and_log_probs(self, time_steps, training=False):
        distribution = self._train_policy.distribution(time_steps).action
        actions = tf.tanh(distribution.input_distribution.mean())
        return actions, -tf.reduce_sum(actions**2, 1)


class CountingSac(Counting, SacWithoutNoise):
    pass


class FixedTemperature(SacWithoutNoise):
    def alpha_loss(self, time_steps, weights=None, training=False):
        return 0 * self._log_alpha


class WithAuxiliaryLoss(SacWithoutNoise):
    """It also calls its TD loss on something else, both before and after its parent does."""

    def critic_loss(self, time_steps, actions, *arguments, **keywords):
        def auxiliary():
            values, _ = self._critic_network_1((time_steps.observation, -actions))
            return tf.reduce_mean(keywords["weights"] * self._td_errors_loss_fn(100.0, values))

        before = auxiliary()
        loss = super().critic_loss(time_steps, actions, *arguments, **keywords)
        return loss + 1e-3 * (before + auxiliary())


class Td3WithCloning(Td3Agent):
    """Like TD3+BC. It keeps the batch's actions for its actor's loss."""

    def critic_loss(self, time_steps, actions, *arguments, **keywords):
        self._actions = actions
        return super().critic_loss(time_steps, actions, *arguments, **keywords)

    def actor_loss(self, time_steps, weights=None, training=False):
        chosen, _ = self._actor_network(time_steps.observation)
        cloning = tf.reduce_mean(weights * tf.reduce_sum((chosen - self._actions) ** 2, 1))
        return super().actor_loss(time_steps, weights, training) + cloning


class Td3WithModel(Td3Agent):
    """Its critics' optimizer also trains a model of the rewards."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.model = tf.Variable([0.5, -0.5])

    def _apply_gradients(self, gradients, variables, optimizer):
        if optimizer is self._critic_optimizer:
            gradients, variables = [*gradients, self.model - 1], [*variables, self.model]
        return super()._apply_gradients(gradients, variables, optimizer)


class DdpgWithOwnLosses(DdpgAgent):
    def critic_loss(self, time_steps, actions, next_time_steps, weights=None, training=False):
        values, _ = self._critic_network((time_steps.observation, actions))
        return tf.reduce_mean(weights * self._td_errors_loss_fn(next_time_steps.reward, values))

    def actor_loss(self, time_steps, weights=None, training=False):
        chosen, _ = self._actor_network(time_steps.observation)
        values, _ = self._critic_network((time_steps.observation, chosen))
        return -tf.reduce_mean(weights * values)


class DdpgWithPenalty(DdpgAgent):
    def actor_loss(self, time_steps, weights=None, training=False):
        chosen, _ = self._actor_network(time_steps.observation)
        penalty = tf.reduce_mean(weights * tf.reduce_sum(chosen**2, 1))
        if self.is_reference:  # Its parent needs them as a column.
            weights = weights[:, None]
        return super().actor_loss(time_steps, weights, training) + penalty

    is_reference = False


ALL = [
    *(Munchausen, Conservative, Mellowmax, WarmingUp, TracedAndShrinking),
    *(Centering, WithOwnTargetUpdate),
    *(DoubleCategorical, CountingCategorical),
    *(CountingSac, FixedTemperature, WithAuxiliaryLoss),
    *(CountingTd3, Td3WithCloning, Td3WithModel, DdpgWithOwnLosses, DdpgWithPenalty),
]


def build(kind, optimizer=agents.adam, **options):
    """Returns an agent whose networks have the same arbitrary weights at every call."""
    observation = TIME_STEP.observation
    options = {"gamma": 0.5, "train_step_counter": common.create_variable("step"), **options}
    if issubclass(kind, CategoricalDqnAgent):
        network = categorical_q_network.CategoricalQNetwork(observation, CHOICE, 5)
        agent = kind(TIME_STEP, CHOICE, network, optimizer(), **options)
    elif issubclass(kind, DqnAgent):
        network = q_network.QNetwork(observation, CHOICE, fc_layer_params=[4])
        agent = kind(TIME_STEP, CHOICE, network, optimizer(), **options)
    else:
        options |= {
            "actor_network": actor_network.ActorNetwork(observation, FORCES),
            "critic_network": critic_network.CriticNetwork((observation, FORCES)),
            "actor_optimizer": optimizer(),
            "critic_optimizer": optimizer(),
        }
        if issubclass(kind, SacAgent):
            options["actor_network"] = agents.stochastic_actor(FORCES, fc_layer_params=None)
            options["alpha_optimizer"] = optimizer()
        if issubclass(kind, Td3Agent):
            options["target_policy_noise"] = 0.0
        agent = kind(TIME_STEP, FORCES, **options)
    random = np.random.default_rng(0)
    for variable in agent.trainable_variables:
        variable.assign(random.normal(0, 0.5, variable.shape))
    agent.initialize()
    return agent


def legacy_adam(rate=0.01):
    return tf_keras.optimizers.legacy.Adam(rate)


def filled(agent, **options):
    """Returns a buffer of 8 arbitrary frames, with the priorities 1 to 8.

    C51's own train ignores weights, so for that agent they are all 1.
    """
    options = {"beta": 0 if isinstance(agent, CategoricalDqnAgent) else 1, "seed": 0, **options}
    buffer = tfper.TFPrioritizedReplayBuffer(agent.collect_data_spec, 1, 8, **options)
    random = np.random.default_rng(1)

    def arbitrary(spec):
        most = 2 if spec.dtype.is_integer else 1
        return tf.cast(random.uniform(0, most, [1, 8, *spec.shape]), spec.dtype)

    running = tf.fill([1, 8], MID)
    frames = tf.nest.map_structure(arbitrary, buffer.data_spec)
    frames = frames._replace(step_type=running, next_step_type=running, discount=tf.ones([1, 8]))
    buffer.add_sequence(frames, priorities=[np.arange(1.0, 9)])
    return buffer
