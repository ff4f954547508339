"""What `jit_compile="auto"` goes by: the traced ops, the device and the version, never a timing."""

import tensorflow as tf

from tfper._stages import constants, graphs, sliding_windows
from tfper._stages.graphs import Graph
from tfper._xla import internals

_LARGE_ELEMENTS = 2**18
_MANY_FLOPS = 2e8
_MANY_FLOPS_OF_CONVOLUTIONS = 1.5e8
_MANY_OUTPUTS_OF_CONVOLUTIONS = 5e5
_MANY_WEIGHTS_IN_LOOP = 2**16
_SLOW_ON_CPU = "Depthwise", "Conv3D", "MaxPool3DGrad"


def missing_op(graph: Graph, device: str) -> str | None:
    """Says which op XLA cannot compile, if there is one."""
    device_type = tf.DeviceSpec.from_string(device).device_type
    for op in graph.walk():
        needs_kernel = not (graphs.function_names(op) or graphs.is_sum(op))
        if needs_kernel and not internals.has_xla_kernel(op, device_type):
            return f"XLA lacks the op {op.type}"
    return None


def recompilation(graph: Graph, captured: list[tf.Tensor]) -> str | None:
    """Says why XLA would compile the graph again at every call, if it would.

    The last inputs of `graph` stand for `captured`. Of those, only variables change.
    """
    first = len(graph.inputs) - len(captured)
    for position, op in constants.constant_inputs(graph).items():
        if position < first or captured[position - first].dtype == tf.resource:
            return f"XLA would compile it at every call, since {op.type} needs a constant"
    return None


def slowness_on_cpu(graph: Graph) -> str | None:
    """Says why TensorFlow's own kernels are faster on a CPU, if they are."""
    for op in graph.walk():
        if _is_slow(op):
            return f"XLA is slow at {op.type} on a CPU"
    for op in graph.walk():
        if op.type not in graphs.CALLS and any(map(_is_image_gradient, graph.within(op))):
            return "XLA is slow at a convolution's gradients in a loop or branch on a CPU"
    if _updates_rows_of_large_table(graph):
        return "XLA would pass over a whole table to update a few rows"
    if not internals.HAS_FAST_CPU_LIBRARY and _has_large_products(graph):
        return f"XLA is slow at large products on a CPU in TensorFlow {internals.RELEASE}"
    if _suits_onednn(graph):
        return "oneDNN is faster at large convolutions on this CPU"
    return None


def is_slow_in_a_loop(graph: Graph) -> bool:
    """On a CPU, the gradients of a convolution take many times as long inside a loop of XLA."""
    return any(map(_is_image_gradient, graph.walk()))


def has_large_arrays(graph: Graph) -> bool:
    results = [x for op in graph.walk() for x in op.outputs if x.dtype.is_floating]
    return any((x.shape.num_elements() or 0) >= _LARGE_ELEMENTS for x in results)


def _is_slow(op: tf.Operation) -> bool:
    if op.type == "MaxPoolGrad":  # `cpu_forms` has a fast form for the usual kind.
        return sliding_windows.of_op(op) is None
    if op.type == "AvgPoolGrad":
        return op.get_attr("ksize") != op.get_attr("strides")
    return op.type.startswith(_SLOW_ON_CPU)


def _is_image_gradient(op: tf.Operation) -> bool:
    return "Backprop" in op.type or op.type == "MaxPoolGrad"


def _updates_rows_of_large_table(graph: Graph) -> bool:
    """Such are an embedding's updates by SGD or Adagrad. Adam passes over the table anyway."""
    writes = [(op, inputs[0]) for op, inputs in graph.walk_with_inputs() if graphs.is_write(op)]
    whole = {handle.ref() for op, handle in writes if not graphs.is_sparse_write(op)}
    tables = [handle for _, handle in writes if handle.ref() not in whole]
    sizes = [
        internals.spec_of(x).shape.num_elements() for x in filter(internals.is_variable, tables)
    ]
    return any((size or 0) >= _LARGE_ELEMENTS for size in sizes)


def _has_large_products(graph: Graph) -> bool:
    """The shapes inside a loop are often unknown, so there it goes by the weights.

    A cell's loop takes them as variables, and that of Keras' `LSTM` or `GRU` as matrices.
    """
    taken = [
        x for op, inputs in graph.walk_with_inputs() if op.type in graphs.LOOPS for x in inputs
    ]
    handles = [x for x in taken if x.dtype == tf.resource and internals.is_variable(x)]
    shapes = [internals.spec_of(x).shape for x in handles]
    shapes += [x.shape for x in taken if x.dtype.is_floating and x.shape.rank == 2]
    has_large_loop = any((x.num_elements() or 0) >= _MANY_WEIGHTS_IN_LOOP for x in shapes)
    ops = list(filter(_has_fast_type, graph.walk()))
    return has_large_loop or _has_large_convolutions(ops) or sum(map(_flops, ops)) >= _MANY_FLOPS


def _has_large_convolutions(ops: list[tf.Operation]) -> bool:
    convolutions = [op for op in ops if op.type.startswith("Conv")]
    return sum(map(_flops, convolutions)) >= _MANY_FLOPS_OF_CONVOLUTIONS


def _has_fast_type(op: tf.Operation) -> bool:
    """Without oneDNN, only XLA is fast at floats that are shorter than float32."""
    return any(x.dtype == tf.float32 or internals.uses_onednn(x.dtype) for x in op.outputs)


def _suits_onednn(graph: Graph) -> bool:
    """It does if it trains convolutions that have many outputs, or large ones in bfloat16."""
    convolutions = [op for op in graph.walk() if op.type.startswith("Conv2D")]
    convolutions = [op for op in convolutions if internals.uses_onednn(op.outputs[0].dtype)]
    in_bfloat16 = [op for op in convolutions if op.outputs[0].dtype == tf.bfloat16]
    has_many_outputs = sum(map(_trained_outputs, convolutions)) >= _MANY_OUTPUTS_OF_CONVOLUTIONS
    return has_many_outputs or _has_large_convolutions(in_bfloat16)


def _trained_outputs(op: tf.Operation) -> float:
    """Those of a strided convolution count half, since XLA is closer to oneDNN there."""
    if op.type != "Conv2DBackpropFilter":
        return 0
    outputs = op.inputs[2].shape.num_elements() or 0
    return outputs if max(op.get_attr("strides")) == 1 else outputs / 2


def _flops(op: tf.Operation) -> int:
    """Counts those of a product or convolution."""
    if op.type in ("MatMul", "BatchMatMulV2"):
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        left = op.inputs[0].shape
        result = op.outputs[0]
        terms = left[-2 if is_transposed else -1] if left.rank else 0
    elif op.type == "Conv2D":
        result = op.outputs[0]
        terms = op.inputs[1].shape[:3].num_elements()
    elif op.type in ("Conv2DBackpropInput", "Conv2DBackpropFilter"):
        kernel = op.inputs[1] if op.type == "Conv2DBackpropInput" else op.outputs[0]
        result = op.inputs[2]
        terms = kernel.shape[:3].num_elements()
    else:
        return 0
    return 2 * (result.shape.num_elements() or 0) * (terms or 0)
