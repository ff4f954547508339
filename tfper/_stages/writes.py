"""Copies the writes to variables, so that they take effect only while all checks have passed.

What was written before the first check for NaN, such as the statistics of a batch norm, is put
back at the end. Replicas agree on their status before they write, so that all write or none does.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfper._stages import graphs
from tfper._stages.checking import Checker
from tfper._stages.copies import Copies
from tfper._stages.graphs import Graph
from tfper._stages.stage import Kernels, UserStage
from tfper._stages.updates import Update
from tfper._xla import internals, kernels, ops

_MOST_MERGED_ELEMENTS = 2**17

Tensors = list[tf.Tensor]


class Writes:
    """Those of one stage."""

    def __init__(self, stage: UserStage, kernels: Kernels, checker: Checker) -> None:
        self._kernels = kernels
        self._is_stock = stage.is_stock
        self._is_xla_on_cpu = kernels.xla and stage.place.on_cpu
        self._checker = checker
        self._earlier_values: dict[Any, tf.Tensor] = {}
        """What is to be put back at the end, by the `ref()` of each variable's handle."""

    def copy_update(self, update: Update, copies: Copies) -> None:
        def as_it_is() -> None:
            _copy_ops(update.graph, update.ops, copies, graphs.copy_op)

        def by_selects() -> None:
            _copy_ops(update.graph, update.ops, copies, self.copy_write)

        handles = copies.of(update.handles)
        self._checker.check_gradients(handles, copies.of(update.must_be_finite))
        if self.puts_back_later(handles):
            as_it_is()
            return
        self._checker.agree()

        is_fusable = update.is_dense and len(handles) > 1
        size = sum(internals.spec_of(handle).shape.num_elements() or 0 for handle in handles)
        is_small = size <= _MOST_MERGED_ELEMENTS
        if is_fusable and is_small and self._is_xla_on_cpu and self._is_stock:
            kernels.elementwise(by_selects)
        elif self._is_xla_on_cpu:
            self._wait_for(update.gradients, copies)
            by_selects()
        elif self._kernels.xla:
            by_selects()
        elif is_fusable and self._kernels.compiles_updates and not update.has_fused_kernels:
            tf.function(by_selects, jit_compile=True, autograph=False)()
        else:
            tf.cond(self._checker.has_passed(), as_it_is, lambda: None)

    def copy_write(self, op: tf.Operation, inputs: Tensors) -> Tensors:
        """Copies an op, and undoes its writes unless all has passed. XLA fuses the two."""
        handles = [inputs[i] for i in internals.written_inputs(op)]
        if self.puts_back_later(handles):
            return graphs.copy_op(op, inputs)
        self._checker.agree()
        earlier = [_read(handle) for handle in handles]
        if op.type == "AssignVariableOp":
            value = tf.where(self._checker.has_passed(), inputs[1], earlier[0])
            return graphs.copy_op(op, [handles[0], value])
        results = graphs.copy_op(op, inputs)
        for handle, value in zip(handles, earlier, strict=True):
            self._put_back(handle, value)
        return results

    def puts_back_later(self, handles: Tensors) -> bool:
        """Keeps the values of variables that are about to be written, if no loss is checked yet."""
        if self._checker.has_checked_for_nan:
            return False
        if not self._checker.is_nested:  # Otherwise the branch or loop has done so.
            for handle in handles:
                if handle.ref() not in self._earlier_values:
                    self._earlier_values[handle.ref()] = _read(handle)
        return True

    def finish(self) -> None:
        """Puts back the values that were kept, unless all has passed."""
        self._checker.agree()
        for handle, earlier in self._earlier_values.items():
            self._put_back(handle.deref(), earlier)

    def _put_back(self, handle: tf.Tensor, earlier: tf.Tensor) -> None:
        value = tf.where(self._checker.has_passed(), _read(handle), earlier)
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _wait_for(self, gradients: Tensors, copies: Copies) -> None:
        """Makes the status, and so each write, depend on all gradients.

        XLA copies a weight unless it knows that the backward pass has read it before the write.
        """
        if gradients:
            together = [self._checker.status, *copies.of(gradients)]
            self._checker.status, *arrays = ops.materialize_together(together)
            copies.replace(gradients, arrays)


def _copy_ops(
    graph: Graph,
    originals: list[tf.Operation],
    copies: Copies,
    copy_write: Callable[[tf.Operation, Tensors], Tensors],
) -> None:
    """Copies the ops of an update, and inlines the calls among them."""
    for op in originals:
        inputs = copies.of(op.inputs)
        if op.type in graphs.CALLS:
            (body,) = graph.bodies(op)
            _copy_ops(body, body.ops, Copies(body.inputs, inputs), copy_write)
        elif graphs.is_write(op):
            copies.record(op, copy_write(op, inputs))
        else:
            copies.record(op, graphs.copy_op(op, inputs))


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=internals.spec_of(handle).dtype)
