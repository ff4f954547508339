"""Stands between an agent and its `td_errors_loss_fn`, to give each row a loss and an error."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo, TFAgent

from tfper._agents import private
from tfper._agents.trainers.row_by_row import RowByRow
from tfper._python.overrides import Function, overriding


class Call(NamedTuple):
    targets: tf.Tensor
    predictions: tf.Tensor


@dataclasses.dataclass
class Calls:
    """What the function was given during one call of the agent's `train` or `loss`."""

    is_left_out: tf.Tensor | None
    """The steps of a recurrent agent's windows whose loss is to be 0."""
    in_parent: list[Call] = dataclasses.field(default_factory=list)
    elsewhere: list[Call] = dataclasses.field(default_factory=list)
    is_in_parent: bool = False
    was_reduced: bool = False

    @property
    def of_td_loss(self) -> list[Call]:
        """Those of the parent's loss or, if a subclass has replaced that, all."""
        return self.in_parent or self.elsewhere


class TdLoss:
    def __init__(self, agent: TFAgent, parent: type[TFAgent], method: str) -> None:
        """`method` is the one with which `parent` computes its TD loss."""
        self._agent = agent
        self._parent = parent
        self._method = method
        self._rank = 1 if agent.train_sequence_length else 2
        """A recurrent agent has a loss for each step of each row."""
        self._row_by_row: RowByRow | None = None

    @contextlib.contextmanager
    def installed(self, is_left_out: tf.Tensor | None = None) -> Iterator[Calls]:
        calls = Calls(is_left_out)
        with (
            overriding(self._agent, private.TD_LOSS, functools.partial(self._around, calls)),
            overriding(self._parent, self._method, functools.partial(self._around_parent, calls)),
        ):
            yield calls

    def check(self, calls: Calls, loss_info: LossInfo) -> None:
        """Raises if a subclass has taken the losses of the rows for one number."""
        if calls.was_reduced and loss_info.loss.shape.rank:
            raise ValueError(
                f"This {type(self._agent).__name__} counts on its td_errors_loss_fn to reduce the "
                "batch, but the weights need a loss for each row. Use tf.reduce_mean on its result."
            )

    def _around(self, calls: Calls, function: Function) -> Function:
        def td_loss(*arguments: Any, **keywords: Any) -> Any:
            losses = function(*arguments, **keywords)
            if len(arguments) != 2 or keywords:
                return losses
            return self._take(calls, function, Call(*arguments), losses)

        return td_loss

    def _around_parent(self, calls: Calls, loss: Function) -> Function:
        """A subclass of DQN or SAC may hand its parent another function."""
        stand_in = getattr(self._agent, private.TD_LOSS)

        def parents_loss(agent: TFAgent, *arguments: Any, **keywords: Any) -> Any:
            given = keywords.get("td_errors_loss_fn")
            if given is not None and given is not stand_in:
                keywords["td_errors_loss_fn"] = self._around(calls, given)
            calls.is_in_parent = True
            try:
                return loss(agent, *arguments, **keywords)
            finally:
                calls.is_in_parent = False
                if given is not None and getattr(agent, private.TD_LOSS) is not stand_in:
                    setattr(agent, private.TD_LOSS, given)  # DQN keeps what it is given.

        return parents_loss

    @tf.autograph.experimental.do_not_convert
    def _take(self, calls: Calls, function: Function, call: Call, losses: tf.Tensor) -> tf.Tensor:
        """Notes a call, and returns a loss for each row. An auxiliary loss stays as it is."""
        if calls.is_in_parent:
            calls.in_parent.append(call)
        elif not calls.in_parent and len(call.predictions.shape) == self._rank:
            calls.elsewhere.append(call)
        else:
            return losses

        if len(losses.shape) < self._rank:
            if self._row_by_row is None or self._row_by_row.loss is not function:
                self._row_by_row = RowByRow(function)
            losses = self._row_by_row(call.targets, call.predictions)
            calls.was_reduced = True
        if calls.is_left_out is None or len(losses.shape) != 2:
            return losses
        return tf.where(calls.is_left_out, tf.zeros_like(losses), losses)
