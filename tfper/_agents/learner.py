"""`PrioritizedLearner`: a `train.Learner` that draws from a prioritized buffer."""

from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf
from tf_agents.agents import tf_agent
from tf_agents.agents.td3 import td3_agent
from tf_agents.train import learner

from tfper._agents import batches, trainers
from tfper._agents.learning import ErrorFn
from tfper._agents.train_step import make_train_step
from tfper._buffer.methods import SamplerMethods
from tfper._stages import runner
from tfper._stages.stage import JitCompile


@gin.configurable
class PrioritizedLearner(learner.Learner):
    """A `Learner` whose every step is that of `make_train_step`.

    It draws in the graph, without a dataset, so each batch sees the priorities of the last. Like
    any `Learner`, it checkpoints the agent and not the buffer.
    """

    def __init__(
        self,
        root_dir: str,
        train_step: tf.Variable,
        agent: tf_agent.TFAgent,
        buffer: SamplerMethods | Sequence[SamplerMethods],
        sample_batch_size: int | Sequence[int],
        *,
        num_steps: int | None = None,
        error_fn: ErrorFn | None = None,
        transform: batches.Transform | None = None,
        jit_compile: JitCompile | None = None,
        **learner_arguments: Any,
    ) -> None:
        """Takes the arguments of `make_train_step`, and by keyword the others of `Learner`."""
        for name in ("experience_dataset_fn", "after_train_strategy_step_fn"):
            if learner_arguments.get(name):
                raise ValueError(f"{name} is not supported: this learner draws and updates itself.")
        if tf.int64 != train_step.dtype or tf.int64 != agent.train_step_counter.dtype:
            raise TypeError(
                "A Learner needs an int64 step counter, as train_step and as the agent's "
                "train_step_counter. Make it with train_utils.create_train_step()."
            )
        self._step = make_train_step(
            agent,
            buffer,
            sample_batch_size,
            num_steps=num_steps,
            error_fn=error_fn,
            transform=transform,
            jit_compile=jit_compile,
        )
        self._experience_iterator = None
        super().__init__(root_dir, train_step, agent, **learner_arguments)

    def single_train_step(self, iterator: None) -> tf_agent.LossInfo:
        """Trains on one batch from the buffer, on each replica. `run` calls it."""
        if iterator is not None:
            raise ValueError("iterator is not supported: this learner draws from its buffer.")
        return self.strategy.run(self._step, options=self._strategy_run_options)

    def loss(
        self, experience_and_sample_info: Any = None, reduce_op: Any = tf.distribute.ReduceOp.SUM
    ) -> tf_agent.LossInfo:
        """Returns `agent.loss` on the given batch, or the weighted loss on a new one.

        It changes no priority.
        """
        if experience_and_sample_info is None:
            losses = self._loss_on_replicas()
        elif isinstance(self._agent, td3_agent.Td3Agent):  # Its `loss` is not implemented.
            agent, given = self._agent, experience_and_sample_info[:1]
            losses = self.strategy.run(lambda x: trainers.weighted_loss(agent, x, None), given)
        else:
            return super().loss(experience_and_sample_info, reduce_op)

        def reduce(values: Any) -> tf.Tensor:
            rank = self.strategy.experimental_local_results(values)[0].shape.rank
            return self.strategy.reduce(reduce_op, values, axis=tuple(range(rank)) or None)

        return tf.nest.map_structure(reduce, losses)

    @tf.function(autograph=False)
    def _loss_on_replicas(self) -> tf_agent.LossInfo:
        return self.strategy.run(self._weighted_loss)

    def _weighted_loss(self) -> tf_agent.LossInfo:
        drawn = [part.prepare(*part.sample()) for part in self._step.parts]
        with runner.without_summaries_under_xla():
            return trainers.weighted_loss(self._agent, *batches.join(drawn))
