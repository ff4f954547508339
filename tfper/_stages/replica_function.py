"""Runs a function on each replica of a strategy, in one call from the host."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfper._stages import devices, graphs
from tfper._stages.places import OnReplicas
from tfper._stages.rounds import Tensors
from tfper._stages.splitting import SplitProgram
from tfper._types import Trace
from tfper._xla import distribute_internals, internals, strategies

_ONE_CALL_AT_A_TIME = threading.RLock()
"""The updates of two threads must reach all replicas in the same order."""


class Shares(NamedTuple):
    """A result of which each local replica has a share: its rows, or its part of a loss."""

    tensors: Tensors


class Division(NamedTuple):
    """Says of each input and output of a function whether the replicas divide it.

    All replicas get the same of any other input, and the first one gives any other output.
    """

    inputs: list[bool]
    outputs: list[bool]


def merged(result: tf.Tensor | Shares, device: str) -> tf.Tensor:
    """Returns the rows of all local replicas, or the sum of their scalars."""
    if not isinstance(result, Shares):
        return result
    with tf.device(device):
        if result.tensors[0].shape.rank:
            return tf.concat(result.tensors, 0)
        return tf.add_n(result.tensors)


def divided(place: OnReplicas, result: tf.Tensor) -> tf.distribute.DistributedValues:
    """Undoes `merged`, for a caller inside `strategy.run`. Each replica gets an equal share."""
    count = place.local_replicas
    if result.shape.rank:
        return strategies.distribute(place.strategy, tf.split(result, count))
    share = result / count if result.dtype.is_floating else result
    # If all returned the same tensor, `strategy.run` would unwrap it, and it could not be summed.
    return strategies.distribute(place.strategy, [tf.identity(share) for _ in range(count)])


class ReplicaFunction:
    """Is to replicas what `DeviceFunction` is to one device.

    A foreign variable is one that was made outside the strategy's scope. It is copied to each
    replica at each call. If the function assigns it, the first replica's value is copied back.
    """

    def __init__(
        self,
        function: Callable[..., Tensors],
        specs: Sequence[tf.TensorSpec],
        place: OnReplicas,
        xla: bool,
        division: Division,
    ) -> None:
        """`specs` are those of whole inputs, with the rows of all local replicas."""
        self._place = place
        self._division = division
        self._xla = xla
        pairs = zip(specs, division.inputs, strict=True)
        own_specs = [place.share_of(spec) if is_divided else spec for spec, is_divided in pairs]
        program = self._trace_for_replicas(function, own_specs)

        for variable in map(_variable_of, program.captured_inputs):
            if variable is not None:
                self._require_in_place(variable, variable.name)
        variables = internals.variables_of(program)
        assigned = internals.assigned_by(program)
        self._foreign = [x for x in variables.values() if self._is_foreign(x)]
        self._assigned = [x for x in self._foreign if id(x.handle) in assigned]
        self._copies = [self._new_copy(x) for x in self._foreign]
        self._program = self._with_copies(program, own_specs) if self._foreign else program
        self._split = None if place.is_tpu else SplitProgram(self._program, xla)
        self._has_sums = self._split is None or self._split.has_exchanges

        with tf.device(None):
            trace = graphs.trace("replicas", self._run, specs, for_xla=False)
        self._call = internals.DirectCall(trace, is_compiled=False)
        self._captures = internals.captures_of(trace)

    def __call__(self, inputs: Tensors) -> list[tf.Tensor | Shares]:
        with _ONE_CALL_AT_A_TIME if self._has_sums else contextlib.nullcontext():
            arguments = inputs + self._captures()
            results = self._call(arguments, tf.executing_eagerly()) or []
        outputs: list[tf.Tensor | Shares] = []
        start = 0
        for is_divided in self._division.outputs:
            stop = start + (self._place.local_replicas if is_divided else 1)
            outputs.append(Shares(results[start:stop]) if is_divided else results[start])
            start = stop
        return outputs

    def _trace_for_replicas(
        self, function: Callable[..., Tensors], specs: Sequence[tf.TensorSpec]
    ) -> Trace:
        with tf.device(None):
            return graphs.trace("program", function, specs, self._xla, self._place.tracing)

    def _is_foreign(self, variable: tf.Variable) -> bool:
        if distribute_internals.distributed_variable_of(variable.handle) is not None:
            return False
        return self._place.local_replicas > 1 or variable.device != self._place.device

    def _new_copy(self, variable: tf.Variable) -> tf.Variable:
        zeros = np.zeros(variable.shape, variable.dtype.as_numpy_dtype)
        copy = self._place.new_variable(zeros, "copy")
        self._require_in_place(copy, variable.name)
        return copy

    def _require_in_place(self, variable: tf.Variable, name: str) -> None:
        if self._xla:
            first = distribute_internals.components_of(variable)[0]
            devices.require_on(self._place.device, first, name)

    def _with_copies(self, program: Trace, specs: list[tf.TensorSpec]) -> Trace:
        """Returns a program that also takes the foreign variables' values, and gives new ones."""
        copies = {id(x.handle): copy for x, copy in zip(self._foreign, self._copies, strict=True)}
        call = internals.DirectCall(program)

        def run(*inputs: tf.Tensor) -> Tensors:
            for copy, value in zip(self._copies, inputs[len(specs) :], strict=True):
                copy.assign(value, read_value=False)
            captures = program.captured_inputs
            captures = [copies[id(x)].handle if id(x) in copies else x for x in captures]
            results = call([*inputs[: len(specs)], *captures], eager=False) or []
            return [*results, *[copies[id(x.handle)].read_value() for x in self._assigned]]

        more_specs = [tf.TensorSpec(x.shape, x.dtype) for x in self._foreign]
        return self._trace_for_replicas(run, specs + more_specs)

    def _run(self, *inputs: tf.Tensor) -> Tensors:
        """The host's graph. Of a divided output it returns a tensor for each local replica."""
        count = self._place.local_replicas
        # TensorFlow would copy an input to any replica that takes it, and might keep that copy.
        with tf.device(None if self._place.is_tpu else self._place.device):
            inputs = tuple(map(tf.identity, inputs))
        pairs = zip(inputs, self._division.inputs, strict=True)
        columns = [tf.split(x, count) if is_divided else [x] * count for x, is_divided in pairs]
        columns += [[variable.read_value()] * count for variable in self._foreign]
        arguments = [[column[index] for column in columns] for index in range(count)]

        strategy = self._place.strategy
        with distribute_internals.outside_strategy():
            if self._split is None:
                results = self._run_on_tpu(arguments)
            else:
                results = self._split.run(strategy, arguments, _on_replica)

        new_values = results[0][len(self._division.outputs) :]
        for variable, value in zip(self._assigned, new_values, strict=True):
            variable.assign(value, read_value=False)
        outputs = []
        for index, is_divided in enumerate(self._division.outputs):
            outputs += [own[index] for own in (results if is_divided else results[:1])]
        return outputs

    def _run_on_tpu(self, arguments: list[Tensors]) -> list[Tensors]:
        """A TPU sums within its program, so that runs whole."""
        strategy = self._place.strategy
        call = internals.DirectCall(self._program)

        def tfper_step(*inputs: tf.Tensor) -> Tensors:
            captures = [_on_chip(x) for x in self._program.captured_inputs]
            return call([*inputs, *captures], eager=False) or []

        values = [strategies.distribute(strategy, x) for x in zip(*arguments, strict=True)]
        results = strategy.run(tf.autograph.experimental.do_not_convert(tfper_step), values)
        return list(strategy.experimental_local_results(results))


def _on_replica(captured: tf.Tensor, index: int) -> tf.Tensor:
    """Returns what a local replica takes in the place of a tensor that the first has captured."""
    variable = _variable_of(captured)
    if variable is None:
        return captured
    return distribute_internals.components_of(variable)[index].handle


def _on_chip(captured: tf.Tensor) -> tf.Tensor:
    """Like `_on_replica`, inside the `strategy.run` of a TPU."""
    variable = _variable_of(captured)
    return graphs.inlined(captured) if variable is None else variable.handle


def _variable_of(captured: tf.Tensor) -> tf.Variable | None:
    variable = distribute_internals.distributed_variable_of(captured)
    if variable is None:
        return None
    if distribute_internals.components_of(variable)[0].handle is not captured:
        raise ValueError(
            f"The step uses another replica's component of the variable {variable.name!r}. Use the "
            "variable itself, and not its values."
        )
    return variable
