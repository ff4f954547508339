"""Calls the user's own agent with weights, while this thread overrides some of its functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf
from tf_agents.agents.tf_agent import LossInfo, TFAgent

from tfper._agents import private
from tfper._python import overrides
from tfper._python.overrides import Function, overriding
from tfper._types import Nest
from tfper._xla import internals


class Result(NamedTuple):
    loss_info: LossInfo
    errors: tf.Tensor | None
    """They are unweighted, and `[B]` or `[B, T-1]`. They may be None if they are not needed."""


class Trainer:
    """Trains any agent whose `train` applies weights. Its subclasses also find the errors."""

    parent: ClassVar[type[TFAgent]] = TFAgent
    """The class of TF-Agents that the agent is or derives from."""
    stock_agents: ClassVar[tuple[type[TFAgent], ...]] = ()

    def __init__(self, agent: TFAgent, needs_errors: bool) -> None:
        self.agent = agent
        self.name = type(agent).__name__
        self.needs_errors = needs_errors
        self._methods = [name for name in dir(self.parent) if name.endswith(("loss", "train"))]
        self.changed_methods = [name for name in self._methods if self._is_changed(name)]
        """Those of the parent's methods for losses and training that a subclass overrides."""
        self._has_used_weights = False

    @property
    def is_stock(self) -> bool:
        """Whether the agent is one of TF-Agents' six, and its optimizers are Keras' own."""
        packages = {type(optimizer).__module__.split(".")[0] for optimizer in self.optimizers}
        return type(self.agent) in self.stock_agents and packages <= {"keras", "tf_keras"}

    @property
    def counts_one_step(self) -> bool:
        """Whether training is known to add exactly 1 to the agent's step counter."""
        return not {"train", private.TRAIN} & {*self.changed_methods}

    @property
    def optimizers(self) -> list[Any]:
        return _optimizers_in(self.agent)

    @property
    def wants_graph(self) -> bool:
        """Whether all that `agent.train` does lies in a `tf.function` of the user's."""
        traced = self.traced_methods()
        is_wrapped = "train" in vars(self.agent) or self._is_changed("train")
        return "train" in traced or (private.TRAIN in traced and not is_wrapped)

    def build_optimizers(self) -> None:
        """Makes the optimizers' slots in a fixed order, before a `Learner` calls `agent.train`."""

    def train(self, experience: Nest, weights: tf.Tensor) -> Result:
        return Result(self.call_train(experience, weights), None)

    def loss(self, experience: Nest, weights: tf.Tensor | None) -> LossInfo:
        """Returns the loss without training."""
        return self.call_loss(experience, weights)

    def call_train(self, experience: Nest, weights: tf.Tensor) -> LossInfo:
        """Calls `agent.train`, with any wrapper around it. It raises if the weights get lost."""
        with (
            self._requiring_use(weights) as watched,
            self.without_functions(),
            self._watching_wrapper(),
        ):
            loss_info = self.agent.train(experience, weights=watched)
        return loss_info

    def call_loss(self, experience: Nest, weights: tf.Tensor | None, **keywords: Any) -> LossInfo:
        agent = self.agent
        with (
            self.without_functions(),
            overriding(agent, private.BOUND_LOSS, lambda _: getattr(agent, private.LOSS)),
        ):
            return agent.loss(experience, weights=weights, **keywords)

    @contextlib.contextmanager
    def without_functions(self) -> Iterator[None]:
        """Unwraps the agent's `tf.function`s, whose traces would ignore the overrides."""
        with contextlib.ExitStack() as stack:
            for name, function in self.traced_methods().items():
                plain = internals.with_autograph_of(function, self._python_of(name, function))
                stack.enter_context(overriding(self.agent, name, _returning(plain)))
            yield

    def traced_methods(self) -> dict[str, Any]:
        """Returns the methods that are `tf.function`s, by name."""
        methods = {name: overrides.original(getattr(self.agent, name)) for name in self._methods}
        functions = {name: internals.innermost_function(x) for name, x in methods.items()}
        return {name: function for name, function in functions.items() if function is not None}

    def converted(self, experience: Nest) -> Nest:
        """Returns what the agent itself is to get, of what a wrapper has passed on."""
        return experience

    def _python_of(self, name: str, function: Any) -> Function:
        """A method that was bound earlier would ignore an override in its class."""
        plain = function.python_function
        agent = self.agent
        if getattr(plain, "__self__", None) is agent and plain.__name__ == name:
            return functools.partial(getattr(type(agent), name), agent)
        return plain

    def _is_changed(self, name: str) -> bool:
        return getattr(type(self.agent), name) is not getattr(self.parent, name)

    @contextlib.contextmanager
    def _watching_wrapper(self) -> Iterator[None]:
        """Requires that whatever wraps `TFAgent.train` hands it weights, in the current graph.

        A subclass's own `train` may call its parent's as it likes, or not at all.
        """
        agent = self.agent
        graph = _current_graph()
        is_strict = private.uses_bound_functions(agent) and not self._is_changed("train")
        calls: list[Any] = []

        def train(experience: Nest, weights: tf.Tensor | None, **keywords: Any) -> LossInfo:
            if is_strict and _current_graph() is not graph:
                raise self._is_hidden()
            if is_strict and weights is None:
                raise self._ignores_weights()
            calls.append(weights)
            own_train = getattr(agent, private.TRAIN)
            return own_train(experience=self.converted(experience), weights=weights, **keywords)

        with overriding(agent, private.BOUND_TRAIN, _returning(train)):
            yield
        if is_strict and not calls:
            raise self._is_hidden()

    @contextlib.contextmanager
    def _requiring_use(self, weights: tf.Tensor) -> Iterator[tf.Tensor]:
        """Gives a copy of `weights`. The first time, an op must read it if the agent learns."""
        if self._has_used_weights:
            yield weights
            return
        copy = tf.identity(weights)
        with internals.counting_readers(copy) as count_readers:
            yield copy
        if not count_readers() and self.agent.trainable_variables:
            raise self._ignores_weights()
        self._has_used_weights = True

    def _is_hidden(self) -> ValueError:
        return ValueError(
            f"The train of this {self.name} was replaced by a function that does not call it, or "
            "that calls it through a tf.function, so tfper cannot apply the weights. Pass the "
            "agent with its own train. A tf.function may only be the outermost wrapper."
        )

    def _ignores_weights(self) -> ValueError:
        return ValueError(
            f"The train of this {self.name} ignores its argument weights, so prioritized draws "
            "would bias it. Pass the weights on to the loss, and multiply each row's by them."
        )


def _optimizers_in(owner: object) -> list[Any]:
    """Some, such as `LossScaleOptimizer`, hold another."""
    own = [x for x in vars(owner).values() if hasattr(x, "apply_gradients")]
    return own + [inner for optimizer in own for inner in _optimizers_in(optimizer)]


def _current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _returning(function: Function) -> Callable[[Function], Function]:
    return lambda _: function
