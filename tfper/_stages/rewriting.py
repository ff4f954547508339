"""Copies a traced graph op by op, so that it means the same on either kind of kernels.

- A random op becomes a stateless one, which follows the stage's `RandomStream`.
- An op that could raise sets the status instead, by way of the `Checker`.
- So does a gradient that is not finite, before it reaches a trainable variable.
- `Writes` lets a variable change only while the status is `PASSED`.

Calls are inlined, and branches and loops built anew, if they hold any such op. So it does not
matter when a `tf.function` among them was traced.
"""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfper._stages import conditions, cpu_forms, first_replica, graphs, seeding, status, updates
from tfper._stages.checking import Checker
from tfper._stages.copies import Copies
from tfper._stages.graphs import Graph
from tfper._stages.places import Place
from tfper._stages.stage import Kernels, UserStage
from tfper._stages.updates import Update
from tfper._stages.writes import Writes
from tfper._xla import internals, loops

Tensors = list[tf.Tensor]


class Rewriter:
    """Copies one graph into the current one."""

    def __init__(
        self, stage: UserStage, kernels: Kernels, failures: status.Failures, trainable: set[int]
    ) -> None:
        """`trainable` has the `id` of the handle of each trainable variable."""
        assert stage.random
        self._stage = stage
        self._kernels = kernels
        self._is_xla_on_cpu = kernels.xla and stage.place.on_cpu
        # Replicas that all do the same are like one device, and need not agree on a status.
        self._place = Place(stage.place.device) if stage.is_undivided else stage.place
        self._checker = Checker(self._place, failures, trainable)
        self._writes = Writes(stage, kernels, self._checker)
        self._random = stage.random
        self._key: seeding.Key | None = None
        self._random_ops = itertools.count()

    @property
    def has_checks(self) -> bool:
        return self._checker.has_checks

    def rewrite(self, graph: Graph, inputs: Tensors, before: Tensors) -> tuple[Tensors, tf.Tensor]:
        """Returns the outputs and the status. `before` has the statuses of earlier stages."""
        self._checker.status = status.first_of(before or [tf.constant(status.PASSED)])
        if any(op.type in seeding.STATELESS for op in graph.walk()):
            step = self._random.next_step()
            self._key = seeding.Key(self._random.seed, step, self._owner_of_numbers())
        outputs = self._copy_graph(graph, inputs)
        self._writes.finish()
        return outputs, self._checker.status

    def _copy_graph(
        self, graph: Graph, inputs: Tensors, only_if: tf.Tensor | None = None
    ) -> Tensors:
        """The graph's checks count `only_if` that tensor is true."""
        copies = Copies(graph.inputs, inputs)
        reads: dict[Hashable, tf.Tensor] = {}
        for item in updates.grouped(graph):
            if isinstance(item, Update):
                self._writes.copy_update(item, copies)
                reads.clear()
                continue
            arguments = copies.of(item.inputs)
            if item.type == "ReadVariableOp":
                # With one read of each variable, Grappler sees that a network is run twice.
                if arguments[0].ref() not in reads:
                    reads[arguments[0].ref()] = self._copy_op(graph, item, arguments)[0]
                results = [reads[arguments[0].ref()]]
            else:
                with self._with_key_for(item):
                    results = self._copy_op(graph, item, arguments, only_if)
                if item.op_def.is_stateful and internals.written_inputs(item):
                    reads.clear()
            copies.record(item, results)
        return copies.of(graph.outputs)

    def _copy_op(
        self, graph: Graph, op: tf.Operation, inputs: Tensors, only_if: tf.Tensor | None = None
    ) -> Tensors:
        if op.type == "Identity":
            return inputs
        if conditions.may_raise(op):
            self._checker.check(op, inputs, only_if)
            if op.type in conditions.ONLY_CHECKS:
                return inputs[: len(op.outputs)]
            if not self._kernels.xla:
                inputs = conditions.harmless_inputs(op, inputs, self._checker.has_passed())
        if self._key is not None and op.type in seeding.STATELESS:
            key = self._key._replace(seed=self._key.seed + next(self._random_ops))
            return [seeding.STATELESS[op.type](inputs, op.outputs[0].dtype, key)]
        if graphs.is_write(op):
            return self._writes.copy_write(op, inputs)
        is_compiled_call = self._kernels.xla and op.type in graphs.CALLS and graph.bodies(op)
        if is_compiled_call or any(map(_is_rewritten, graph.within(op))):
            return self._copy_control_flow(graph, op, inputs, only_if)
        if self._is_xla_on_cpu:
            in_loop = self._checker.is_nested or self._kernels.in_loop
            faster = cpu_forms.faster_form(op, inputs, self._stage.is_stock, in_loop)
            if faster is not None:
                return [faster]
        return graphs.copy_op(op, inputs)

    def _owner_of_numbers(self) -> tf.Tensor | np.int64:
        """The replicas of a worker share their random numbers if they all do the same."""
        place = self._stage.place
        return np.int64(place.first_number) if self._stage.is_undivided else place.replica_number()

    @contextlib.contextmanager
    def _with_key_for(self, op: tf.Operation) -> Iterator[None]:
        """What is done once for all replicas, such as a reset of weights, draws alike on each."""
        own_key = self._key
        if own_key is not None and first_replica.is_cross_replica(op):
            self._key = own_key._replace(replica=np.int64(0))
        yield
        self._key = own_key

    # Calls, branches and loops

    def _copy_control_flow(
        self, graph: Graph, op: tf.Operation, inputs: Tensors, only_if: tf.Tensor | None
    ) -> Tensors:
        bodies = graph.bodies(op)
        if op.type in graphs.CALLS:
            return self._copy_graph(bodies[0], inputs, only_if)
        has_sums = any(map(graphs.is_sum, graph.within(op)))
        if has_sums and op.type in graphs.BRANCHES:
            self._checker.require_same_choice(op, inputs[0])
        if any(map(graphs.is_write, graph.within(op))):
            written = [inputs[i] for i in internals.written_inputs(op)]
            waits = self._writes.puts_back_later(list(filter(internals.is_variable, written)))
            if has_sums or not waits:
                self._checker.agree()
        if op.type in graphs.LOOPS:
            return self._copy_loop(bodies[0], bodies[1], inputs)

        choice = inputs[0]
        arguments = inputs[1:]
        if op.type in graphs.BRANCHES and (has_sums or self._is_cheaper_than_waiting(bodies)):
            return self._copy_both(bodies, choice, arguments, only_if)
        if op.type in graphs.BRANCHES and not graph.is_used(op):
            choice = tf.cast(tf.reshape(choice, []), tf.bool)
            if _only_asserts(graph.within(op)):
                self._copy_asserts(bodies, choice, arguments, only_if)
                return []
            if self._is_xla_on_cpu:
                self._copy_without_results(bodies, choice, arguments)
                return []
        before = self._checker.status
        branches = [functools.partial(self._nested, body, arguments, before) for body in bodies]
        if op.type in graphs.BRANCHES:
            chosen = tf.cond(choice, *branches)
        else:
            chosen = tf.switch_case(choice, branches)
        *results, self._checker.status = tf.nest.flatten(chosen)
        return results

    def _copy_asserts(
        self, branches: list[Graph], choice: tf.Tensor, inputs: Tensors, only_if: tf.Tensor | None
    ) -> None:
        """Runs both branches of `tf.debugging.assert_*`. The host would wait for a GPU's choice."""
        for branch, is_taken in zip(branches, [choice, ~choice], strict=True):
            self._copy_graph(branch, inputs, is_taken if only_if is None else is_taken & only_if)

    def _is_cheaper_than_waiting(self, branches: list[Graph]) -> bool:
        """On several GPUs, the host would wait for each one's choice of a branch."""
        place = self._place
        host_waits = self._kernels.xla and not (place.runs_whole_programs or place.on_cpu)
        return host_waits and all(map(updates.only_updates, branches))

    def _copy_both(
        self, branches: list[Graph], choice: tf.Tensor, inputs: Tensors, only_if: tf.Tensor | None
    ) -> Tensors:
        """Runs both branches, and keeps the writes and results of one.

        Replicas cannot sum within a branch, and that is where TD3 updates its actor.
        """
        choice = tf.cast(tf.reshape(choice, []), tf.bool)
        results = []
        for branch, is_taken in zip(branches, [choice, ~choice], strict=True):
            with self._checker.skipping_unless(is_taken):
                counts = is_taken if only_if is None else is_taken & only_if
                results.append(self._copy_graph(branch, inputs, counts))
        return [tf.where(choice, first, second) for first, second in zip(*results, strict=True)]

    def _copy_without_results(
        self, branches: list[Graph], choice: tf.Tensor, inputs: Tensors
    ) -> None:
        """A `tf.cond` would copy each variable that the branch taken leaves alone."""
        for branch, is_taken in zip(branches, [choice, ~choice], strict=True):
            if any(op.op_def.is_stateful for op in branch.ops):

                def run(before: tf.Tensor, branch: Graph = branch) -> tf.Tensor:
                    return self._nested(branch, inputs, before)[-1]

                self._checker.status = loops.replace_if(is_taken, run, self._checker.status)

    def _copy_loop(self, condition: Graph, body: Graph, inputs: Tensors) -> Tensors:
        carried = [i for i in range(len(inputs)) if not graphs.passes_through(body, i)]
        outer_key = self._key

        def all_inputs(values: Sequence[tf.Tensor]) -> Tensors:
            replaced = dict(zip(carried, values, strict=True))
            return [replaced.get(i, x) for i, x in enumerate(inputs)]

        def goes_on(turn: tf.Tensor, before: tf.Tensor, values: Tensors) -> tf.Tensor:
            return self._nested(condition, all_inputs(values), before)[0]

        def run(
            turn: tf.Tensor, before: tf.Tensor, values: Tensors
        ) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
            self._key = outer_key and outer_key.in_loop(turn)
            *results, after = self._nested(body, all_inputs(values), before)
            self._key = outer_key
            return turn + 1, after, [results[i] for i in carried]

        start = tf.constant(np.int64(0)), self._checker.status, [inputs[i] for i in carried]
        scalar = tf.TensorShape([])
        shapes = scalar, scalar, [body.inputs[i].shape for i in carried]
        _, self._checker.status, values = tf.while_loop(goes_on, run, start, shapes)
        return all_inputs(values)

    def _nested(self, graph: Graph, inputs: Tensors, before: tf.Tensor) -> Tensors:
        """Copies the body of a branch or loop. Returns its outputs, and then its status."""
        with self._checker.inside_body(before):
            return [*self._copy_graph(graph, inputs), self._checker.status]


def _is_rewritten(op: tf.Operation) -> bool:
    is_random = op.type in seeding.STATELESS
    return is_random or graphs.is_write(op) or conditions.may_raise(op) or graphs.is_sum(op)


def _only_asserts(within: Iterator[tf.Operation]) -> bool:
    """Whether the ops are safe to run even where their branch is not taken."""
    return all(op.type in ("Assert", "Const", "Identity") for op in within)
