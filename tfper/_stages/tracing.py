"""Traces a stage, and chooses the kernels that are to run it."""

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfper._stages import choosing, graphs, status
from tfper._stages.graphs import Graph
from tfper._stages.rewriting import Rewriter
from tfper._stages.stage import (
    JitCompile,
    Kernels,
    Stage,
    TracedStage,
    UserStage,
    Values,
    leaves_of,
    refilled,
    select,
)
from tfper._stages.step import Step
from tfper._types import Trace
from tfper._xla import heap, internals, ops

_ALWAYS_COMPILED = Kernels(True, "a buffer's programs are always compiled")


def trace(
    stage: Stage,
    specs: Values,
    jit_compile: JitCompile,
    failures: status.Failures,
    in_loop: bool = False,
) -> TracedStage:
    """Returns the stage, ready for the kernels that `jit_compile` chooses. It writes no summaries.

    `specs` has those of the values that it takes, with the rows of all local replicas. `failures`
    numbers its checks.
    """
    with tf.summary.record_if(False):
        if isinstance(stage, UserStage):
            return _Tracer(stage, specs, failures).choose(jit_compile, in_loop)
        own_specs = stage.place.share_of(select(specs, stage.takes))
        traced = _trace(stage, stage.run, own_specs, for_xla=True)
    gives = result_specs(traced)
    return TracedStage(stage.name, stage.run, stage.place, stage.takes, gives, _ALWAYS_COMPILED)


def trace_all(
    step: Step, jit_compile: JitCompile, failures: status.Failures, in_loop: bool = False
) -> list[TracedStage]:
    traced: list[TracedStage] = []
    for declared in step.stages:
        traced.append(trace(declared, results_of(traced), jit_compile, failures, in_loop))
    return traced


def results_of(stages: list[TracedStage]) -> Values:
    """Returns the specs of all that the stages give, with the rows of all local replicas."""
    return {name: specs for stage in stages for name, specs in stage.whole_results.items()}


def trace_with_summaries(
    stage: UserStage, specs: Values, kernels: Kernels, failures: status.Failures
) -> TracedStage:
    """Traces the stage again for TensorFlow's kernels, with the current summary writer."""
    # In eager mode the host has already asked whether to record, and may ask Python each time.
    with tf.summary.record_if(True) if tf.executing_eagerly() else contextlib.nullcontext():
        return _Tracer(stage, specs, failures).for_tensorflow(kernels)


def result_specs(traced: Trace) -> Values:
    return ops.map_leaves(tf.TensorSpec.from_tensor, traced.structured_outputs)


class _Original(NamedTuple):
    """The user's code, as it was traced."""

    trace: Trace
    graph: Graph


class _Rewritten(NamedTuple):
    stage: TracedStage
    trace: Trace


class _Tracer:
    def __init__(self, stage: UserStage, specs: Values, failures: status.Failures) -> None:
        self._stage = stage
        self._failures = failures
        taken = select(specs, stage.takes + stage.after)
        self._specs = taken if stage.is_undivided else stage.place.share_of(taken)
        self._on_cpu = stage.place.on_cpu

    def choose(self, jit_compile: JitCompile, in_loop: bool) -> TracedStage:
        if self._stage.place.is_tpu:
            kernels = Kernels(True, "a TPU runs nothing else", in_loop=in_loop)
            return self._rewrite(self._original(for_xla=True), kernels).stage
        if jit_compile is False:
            return self.for_tensorflow(Kernels(False, "jit_compile=False"))
        is_auto = jit_compile == "auto"
        if is_auto and internals.has_op_callbacks():
            return self.for_tensorflow(Kernels(False, "tf.debugging checks each op"))
        original = self._original(for_xla=True)
        reason = choosing.slowness_on_cpu(original.graph) if is_auto and self._on_cpu else None
        if reason is None:
            why = "no op is faster without it" if is_auto else "jit_compile=True"
            rewritten = self._rewrite(original, Kernels(True, why, in_loop=in_loop))
            graph = Graph(rewritten.trace.graph)
            missing = choosing.missing_op(graph, self._stage.place.device)
            reason = missing or choosing.recompilation(graph, rewritten.trace.captured_inputs)
            if reason is None:
                return rewritten.stage
            if not is_auto:
                self._object_to_xla(reason, is_fatal=missing is not None)
                return rewritten.stage
        compiles_updates = self._on_cpu and any(map(graphs.is_write, original.graph.walk()))
        return self.for_tensorflow(Kernels(False, reason, compiles_updates))

    def for_tensorflow(self, kernels: Kernels) -> TracedStage:
        """Loops, branches and buffers trace other ops for XLA, so that trace will not do."""
        return self._rewrite(self._original(for_xla=False), kernels).stage

    def _object_to_xla(self, reason: str, is_fatal: bool) -> None:
        message = (
            f"The stage {self._stage.name!r} does not suit XLA: {reason}. Pass "
            'jit_compile="auto" to make_train_step, and call it outside any compiled function.'
        )
        if is_fatal:
            raise ValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _original(self, for_xla: bool) -> _Original:
        stage = self._stage

        def trace_once() -> _Original:
            specs = select(self._specs, stage.takes)
            traced = _trace(stage, stage.run, specs, for_xla, may_debug=not for_xla)
            return _Original(traced, Graph(traced.graph))

        original = trace_once()
        if stage.is_quick_to_trace and _constants(original.graph) != _constants(trace_once().graph):
            raise ValueError(
                f"The {stage.name} takes a value from Python that changes from call to call, such "
                "as one of np.random, and a graph would keep the first. Use tf.random or a "
                "tf.Variable, or wrap that code in tf.numpy_function."
            )
        return original

    def _rewrite(self, original: _Original, kernels: Kernels) -> _Rewritten:
        stage = self._stage
        if self._on_cpu and choosing.has_large_arrays(original.graph):
            heap.keep_freed_memory()
        variables = internals.variables_of(original.trace)
        trainable = {key for key, variable in variables.items() if variable.trainable}
        rewriter = Rewriter(stage, kernels, self._failures, trainable)

        def copy(values: Values) -> Values:
            for variable in original.trace.variables:
                tf.compat.v1.get_default_graph().watch_variable(variable)
            inputs = leaves_of(select(values, stage.takes)) + original.trace.captured_inputs
            before = [values[name] for name in stage.after]
            outputs, ending = rewriter.rewrite(original.graph, inputs, before)
            if stage.after:
                outputs = [status.masked(output, ending) for output in outputs]
            return refilled(original.trace.structured_outputs, outputs) | {stage.status: ending}

        rewritten = _trace(stage, copy, self._specs, kernels.xla)
        takes = tuple(self._specs)
        traced = TracedStage(
            name=stage.name,
            run=lambda values: rewritten(*leaves_of(select(values, takes))),
            place=stage.place,
            takes=takes,
            gives=result_specs(rewritten),
            kernels=kernels,
            is_slow_in_a_loop=self._on_cpu and choosing.is_slow_in_a_loop(original.graph),
            has_checks=rewriter.has_checks,
            undivided=frozenset([*takes, *stage.gives] if stage.is_undivided else []),
        )
        return _Rewritten(traced, rewritten)


def _trace(
    stage: Stage,
    run: Callable[[Values], Values],
    specs: Values,
    for_xla: bool,
    may_debug: bool = False,
) -> Trace:
    def flat(*inputs: tf.Tensor) -> Values:
        return run(refilled(specs, inputs))

    name = stage.name.replace(" ", "_")
    return graphs.trace(name, flat, leaves_of(specs), for_xla, stage.place.tracing, may_debug)


def _constants(graph: Graph) -> list[bytes]:
    constants = [op for op in graph.walk() if op.type == "Const"]
    numbers = [op for op in constants if op.outputs[0].dtype != tf.string]
    return [op.get_attr("value").SerializeToString() for op in numbers]
