"""Finds out whether XLA would compile a graph again at every call.

XLA needs some inputs of ops, such as shapes and the bounds of slices, as constants. TensorFlow
follows each of them back to the arguments and variables that it comes from, and compiles the
program anew whenever one of those has a new value. This module takes the same way back.
"""

import tensorflow as tf

from tfper._stages import graphs
from tfper._stages.graphs import Graph

_CONSTANT_INPUTS = {
    *("alg", "axis", "begin", "block_shape", "concat_dim", "crops", "crop_size", "delta", "depth"),
    *("dim", "dimension", "dims", "element_shape", "end", "filter_sizes", "input_sizes", "k"),
    *("limit", "max_num_elements", "multiples", "num", "num_elements", "num_samples"),
    *("num_segments", "orig_input_shape", "paddings", "perm", "reduction_indices", "s0", "s1"),
    *("shape", "size", "size_splits", "split_dim", "start", "strides"),
}
"""The names that those inputs have in the definitions of ops."""
_READ_ONLY_SHAPES = {"Rank", "Shape", "ShapeN", "Size", "VariableShape"}
_READ_ONLY_SHAPES |= {"TensorListElementShape", "TensorListLength"}


def constant_inputs(graph: Graph) -> dict[int, tf.Operation]:
    """Returns the positions of the inputs that must be constants, each with an op that needs it."""
    needed_by: dict[tf.Operation, tf.Operation] = {}
    for op in reversed(graph.ops):
        if op.type in _READ_ONLY_SHAPES:
            continue
        if op in needed_by:
            causes = dict.fromkeys(range(len(op.inputs)), needed_by[op])
        else:
            causes = _constant_inputs_of(graph, op)
        for position, cause in causes.items():
            needed_by.setdefault(op.inputs[position].op, cause)
    return {i: needed_by[x.op] for i, x in enumerate(graph.inputs) if x.op in needed_by}


def _constant_inputs_of(graph: Graph, op: tf.Operation) -> dict[int, tf.Operation]:
    bodies = graph.bodies(op)
    if not bodies:
        return dict.fromkeys(_named_positions(op), op)
    first = 1 if op.type in graphs.BRANCHES | graphs.CASES else 0
    causes = {first + i: x for body in bodies for i, x in constant_inputs(body).items()}
    if op.type in graphs.LOOPS:
        return {i: x for i, x in causes.items() if graphs.passes_through(bodies[1], i)}
    return causes


def _named_positions(op: tf.Operation) -> list[int]:
    names: list[str] = []
    for argument in op.op_def.input_arg:
        if argument.number_attr:
            names += [argument.name] * op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            names += [argument.name] * len(op.get_attr(argument.type_list_attr))
        else:
            names.append(argument.name)
    return [i for i, name in enumerate(names) if name in _CONSTANT_INPUTS]
