"""Finds the stretches of a graph that only update variables, such as an optimizer's step."""

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from tfper._stages import graphs
from tfper._xla import internals

_ELEMENTWISE = {
    *("Abs", "AddV2", "Cast", "Const", "Equal", "Greater", "Identity", "Less", "Maximum"),
    *("Minimum", "Mul", "Neg", "Pow", "ReadVariableOp", "RealDiv", "Rsqrt", "SelectV2", "Sign"),
    *("Sqrt", "Square", "Sub"),
}


@dataclasses.dataclass
class Update:
    """Writes to variables, and the elementwise ops whose results nothing else needs.

    A write may be a call. With a GPU, Keras updates each variable in a call of its own.
    """

    graph: graphs.Graph
    ops: list[tf.Operation]

    @property
    def is_dense(self) -> bool:
        """Whether it writes only whole variables, and all its shapes are known."""
        has_shapes = all(x.shape.is_fully_defined() for op in self._walk() for x in op.inputs)
        return has_shapes and not any(map(graphs.is_sparse_write, self._walk()))

    @property
    def has_fused_kernels(self) -> bool:
        """Whether TensorFlow has one kernel for each variable's step, as for legacy optimizers."""
        return any(op.type.startswith("ResourceApply") for op in self._walk())

    @property
    def gradients(self) -> list[tf.Tensor]:
        """The arrays of floats, with known shapes, that it takes from other ops."""
        return [x for x in self._floats if x.shape.rank and x.shape.is_fully_defined()]

    @property
    def must_be_finite(self) -> list[tf.Tensor]:
        """The floats that other ops compute for it, unless it may replace them by `tf.where`."""
        replaceable = {
            x.ref()
            for member in self.ops
            for op, inputs in self.graph.with_inputs(member)
            if op.type == "SelectV2"
            for x in inputs
        }
        computed = [x for x in self._floats if x.op.type not in ("Const", "ReadVariableOp")]
        return [x for x in computed if x.ref() not in replaceable]

    @property
    def handles(self) -> list[tf.Tensor]:
        """Those of the variables that it writes."""
        written = [op.inputs[i].ref() for op in self.ops for i in internals.written_inputs(op)]
        return [handle.deref() for handle in dict.fromkeys(written)]

    @property
    def _floats(self) -> list[tf.Tensor]:
        members = set(self.ops)
        taken = {x.ref(): x for op in self.ops for x in op.inputs if x.op not in members}
        return [x for x in taken.values() if x.dtype.is_floating]

    def _walk(self) -> Iterator[tf.Operation]:
        for op in self.ops:
            yield op
            yield from self.graph.within(op)


def only_updates(graph: graphs.Graph) -> bool:
    """Whether the graph does no more than a target network's update does."""
    return all(op.type in _ELEMENTWISE or graphs.is_write(op) for op in graph.ops)


def grouped(graph: graphs.Graph) -> list[tf.Operation | Update]:
    """Returns the ops of `graph`, with those of each update as one item, in an equivalent order.

    An update stands where its last write stood. Its other ops may move there, since nothing that
    they pass uses their results, or touches a variable.
    """
    items: list[tf.Operation | Update] = []
    members: dict[tf.Operation, None] = {}
    updates: list[Update] = []
    results = {output.op for output in graph.outputs}

    for op in reversed(graph.ops):
        if _only_writes(graph, op):
            if not members:
                updates.append(Update(graph, []))
                items.append(updates[-1])
            belongs = True
        else:
            is_private = op not in results and all(user in members for user in graph.users[op])
            belongs = op.type in _ELEMENTWISE and is_private

        if belongs:
            members[op] = None
            updates[-1].ops.insert(0, op)
        else:
            items.append(op)
            if op.op_def.is_stateful:
                members = {}
    return items[::-1]


def _only_writes(graph: graphs.Graph, op: tf.Operation) -> bool:
    """Whether `op` is a write, or a call that only updates, whose results nothing needs."""
    is_updating_call = op.type in graphs.CALLS and any(map(only_updates, graph.bodies(op)))
    return (graphs.is_write(op) or is_updating_call) and not graph.is_used(op)
