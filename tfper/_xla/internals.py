"""All that tfper takes from TensorFlow's private interfaces, and knows of its versions.

A new TensorFlow may move or change any of this, which is why `_install.py` bounds the version.
"""

import abc
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, core, executor, record
from tensorflow.python.framework import (
    auto_control_deps_utils,
    function_def_to_graph,
    kernels,
    op_callbacks,
    op_def_registry,
    tensor_util,
)
from tensorflow.python.ops import handle_data_util, resource_variable_ops, summary_ops_v2
from tensorflow.python.trackable import base
from tensorflow.python.util import _pywrap_util_port, _pywrap_utils

from tfper._types import Nest, TensorLike, Trace

_MINOR_VERSION = int(tf.__version__.split(".")[1])
RELEASE = f"2.{_MINOR_VERSION}"
COMES_WITH_KERAS_2 = _MINOR_VERSION == 15
LAUNCHES_EACH_KERNEL = 18 <= _MINOR_VERSION <= 21
"""Whether XLA's CPU runtime launches kernels one by one, and ignores `compile_as_one_kernel`.

Up to 2.17 a whole program is one native function. 2.20 and 2.21 merge only the smallest loops.
They do merge a call made by `XlaCallModule`, but abort the process on one that has a large gather.
"""
HAS_FAST_CPU_LIBRARY = _MINOR_VERSION >= 22
"""Whether XLA hands a CPU's products and convolutions to YNNPACK, which is faster than Eigen."""

Trackable = base.Trackable
optimization_barrier = xla.optimization_barrier
dynamic_slice = xla.dynamic_slice
dynamic_update_slice = xla.dynamic_update_slice
evaluate_constant = tensor_util.try_evaluate_constant
"""Returns a graph's tensor in NumPy if it follows from constants and known shapes, or else None."""
from_dlpack = tf.experimental.dlpack.from_dlpack
numpy_view = operator.methodcaller("_numpy")
"""Returns an eager tensor's values in NumPy, without the copy that `numpy` makes."""
shape_tuple = operator.methodcaller("_shape_tuple")
"""Returns a tensor's shape as a tuple. A `TensorShape` is slow to make and to compare."""

_ONE_KERNEL = xla_data_pb2.FrontendAttributes(
    map={"xla_cpu_small_call": "true", "inlineable": "false"}
).SerializeToString(deterministic=True)


def uses_onednn(dtype: tf.DType) -> bool:
    """Whether TensorFlow's own CPU kernels for products in this type are those of oneDNN.

    That depends on the processor, unless `TF_ENABLE_ONEDNN_OPTS` says otherwise.
    """
    if dtype not in (tf.float32, tf.bfloat16) or not _pywrap_util_port.IsMklEnabled():
        return False
    if hasattr(_pywrap_utils, "IsBF16SupportedByOneDNNOnThisCPU"):  # The name in older versions.
        return dtype == tf.float32 or _pywrap_utils.IsBF16SupportedByOneDNNOnThisCPU()
    return _pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(dtype)


def under_xla() -> bool:
    """Whether the caller is being traced for XLA, which cannot raise and needs known shapes."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def summary_writer() -> summary_ops_v2.SummaryWriter | None:
    """Returns this thread's default summary writer, or None."""
    return summary_ops_v2._summary_state.writer


@contextlib.contextmanager
def eager_mode() -> Iterator[None]:
    """Runs ops at once, even in a program that builds a graph for a `Session`."""
    with tf.init_scope(), context.eager_mode():
        yield


@contextlib.contextmanager
def counting_readers(tensor: tf.Tensor) -> Iterator[Callable[[], int]]:
    """Gives a function that counts the ops of the block which have taken `tensor`."""
    if not tf.executing_eagerly():
        yield lambda: len(tensor.consumers())
        return
    readers: list[str] = []

    def note(kind: str, inputs: Sequence[tf.Tensor], *_: object, **__: object) -> None:
        readers.extend(kind for x in inputs if x is tensor)

    op_callbacks.add_op_callback(note)
    try:
        yield lambda: len(readers)
    finally:
        op_callbacks.remove_op_callback(note)


def has_op_callbacks() -> bool:
    """Whether `tf.debugging.enable_check_numerics`, or the like, is on for this thread."""
    return bool(context.context().op_callbacks)


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    """Keeps `tf.debugging.enable_check_numerics` from the ops that this thread runs or traces.

    tfper's own use infinities and NaN on purpose, and XLA cannot compile the checks.
    """
    callbacks = context.context().op_callbacks
    suspended = callbacks.copy()
    callbacks.clear()
    try:
        yield
    finally:
        callbacks[:] = suspended


def is_on_tape(tensor: tf.Tensor) -> bool:
    """Whether a `GradientTape` may be asked for a gradient through `tensor`."""
    return record.should_record_backprop([tensor])


def innermost_function(wrapper: object) -> tf.types.experimental.GenericFunction | None:
    """Returns the `tf.function` that holds the Python, or None if `wrapper` is no `tf.function`.

    It also looks through `do_not_convert`, in which a `Learner` wraps its agent's `train`.
    """
    if isinstance(wrapper, tf.types.experimental.GenericFunction):
        return innermost_function(wrapper.python_function) or wrapper
    if hasattr(wrapper, "autograph_info__") and not inspect.ismethod(wrapper):
        return innermost_function(getattr(wrapper, "__wrapped__", None))
    return None


def with_autograph_of(
    function: tf.types.experimental.GenericFunction, plain: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns `plain` as the `tf.function` around it would trace it."""
    if tf.executing_eagerly() or not function._autograph:
        return plain
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, conversion_ctx=enabled)(plain)


def stateful_ops(trace: Trace) -> set[str]:
    """Returns the types of a trace's stateful ops, at any depth."""
    graph = trace.graph.as_graph_def()
    nodes = [*graph.node, *[node for body in graph.library.function for node in body.node_def]]
    definitions = filter(None, [op_def_registry.get(node.op) for node in nodes])
    return {definition.name for definition in definitions if definition.is_stateful}


def gather_runs(vector: tf.Tensor, starts: tf.Tensor, width: int) -> tf.Tensor:
    """Returns `width` consecutive elements from each of `[n, 1]` starts."""
    axes = xla_data_pb2.GatherDimensionNumbers(
        offset_dims=[1], start_index_map=[0], index_vector_dim=1
    )
    return xla.gather(vector, starts, axes, [width])


def scatter_runs(array: tf.Tensor, starts: tf.Tensor, runs: tf.Tensor) -> tf.Tensor:
    """Writes each of `runs` into a vector from one of `[n, 1]` starts on, or to a row's start."""
    element = tf.TensorSpec([], array.dtype)
    replace = tf.function(lambda old, new: new, autograph=False)
    axes = xla_data_pb2.ScatterDimensionNumbers(
        update_window_dims=[1], scatter_dims_to_operand_dims=[0], index_vector_dim=1
    )
    axes.inserted_window_dims.extend(range(array.shape.rank - 1))
    return xla.scatter(array, starts, runs, replace.get_concrete_function(element, element), axes)


def compile_as_one_kernel(call: tf.Operation, needs_constants: bool) -> None:
    """Asks XLA's CPU backend to compile all that `call` runs as one native function.

    TensorFlow 2.22 aborts if it looks for constants among inputs that follow from random numbers.
    """
    call._set_attr("_XlaFrontendAttributes", tf.compat.v1.AttrValue(s=_ONE_KERNEL))
    if not needs_constants:
        call._set_attr("_xla_propagate_compile_time_consts", tf.compat.v1.AttrValue(b=False))


def plain_variable(
    initial: TensorLike, name: str, shape: tf.TensorShape | None = None
) -> tf.Variable:
    """Returns one variable on the current device. `tf.Variable` would let a strategy mirror it."""
    return resource_variable_ops.ResourceVariable(initial, trainable=False, name=name, shape=shape)


def variables_of(trace: Trace) -> dict[int, tf.Variable]:
    """Returns the variables that a trace captures, by the `id` of their handles."""
    return {id(variable.handle): variable for variable in trace.variables}


def assigned_by(trace: Trace) -> set[int]:
    """Returns the `id` of each captured handle whose variable the trace may change."""
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(trace.graph))
    first = len(trace.inputs) - len(trace.captured_inputs)
    return {id(x) for i, x in enumerate(trace.captured_inputs, first) if i not in read_only}


def captures_of(trace: Trace) -> Callable[[], list[tf.Tensor]]:
    """Returns a function that gives the captured inputs for one call of a trace.

    The keys of collective ops are among them, and must be new for each call.
    """
    if trace.graph.deferred_external_captures:
        return lambda: trace.captured_inputs
    return trace.captured_inputs.copy


def spec_of(handle: tf.Tensor) -> tf.TensorSpec:
    """Returns the shape and type of the variable that a handle names."""
    (data,) = resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    return tf.TensorSpec(data.shape, data.dtype)


def is_variable(handle: tf.Tensor) -> bool:
    """Whether a resource is a variable, and not a table or a summary writer."""
    return len(resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type) == 1


def create_eager_variable(next_creator: Callable[..., Any], **arguments: Any) -> tf.Variable:
    """A creator for `tf.variable_creator_scope` that hides from a `tf.function` the variables made
    in an `init_scope`, such as an optimizer's slots. It would trace a second time for their sake.
    """
    if not tf.executing_eagerly():
        return next_creator(**arguments)
    return resource_variable_ops.default_variable_creator_v2(**arguments)


def graph_of_function(op: tf.Operation, name: str) -> tf.Graph:
    """Returns the graph of a function that `op` calls, with its `inputs` and `outputs`."""
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(_function(op, name).cached_definition)


def copy_op(op: tf.Operation, inputs: list[tf.Tensor], functions: list[str]) -> list[tf.Tensor]:
    """Adds an op like `op` to the current graph, with the named functions that it calls."""
    graph = tf.compat.v1.get_default_graph()
    for name in functions:
        graph._add_function_recursive(_function(op, name))
    attributes = dict(op.node_def.attr)
    attributes.pop("_class", None)  # It names ops of the other graph.
    dtypes = [output.dtype for output in op.outputs]
    with tf.device(op.device) if op.device else contextlib.nullcontext():
        copy = graph._create_op_internal(op.type, inputs, dtypes, name=op.type, attrs=attributes)
    return copy.outputs


def copy_static_type(source: tf.Tensor, target: tf.Tensor) -> None:
    """Gives `target` the static shape of `source`, and what is known of a list's elements."""
    target.set_shape(source.shape)
    if source.dtype == tf.variant:
        handle_data_util.copy_handle_data(source, target)


def is_compiled_call(op: tf.Operation) -> bool:
    """Whether `op` calls a function that has `jit_compile=True`."""
    attributes = op.node_def.attr
    return "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b


def written_inputs(op: tf.Operation) -> list[int]:
    """Returns the positions of the resources that `op` may change."""
    written = auto_control_deps_utils.get_read_write_resource_inputs(op)[1]
    return [position for position, tensor in enumerate(op.inputs) if tensor in written]


def has_xla_kernel(op: tf.Operation, device_type: str) -> bool:
    """Whether XLA can compile `op`, with its types, for a "CPU", "GPU" or "TPU"."""

    def allows(constraint: Any) -> bool:
        value = op.get_attr(constraint.name)
        dtypes = value if isinstance(value, list) else [value]
        return all(x.as_datatype_enum in constraint.allowed_values.list.type for x in dtypes)

    candidates = _xla_kernels(op.type, device_type)
    return any(all(map(allows, kernel.constraint)) for kernel in candidates)


@functools.cache
def _xla_kernels(op_type: str, device_type: str) -> list[Any]:
    register_xla_kernels()
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in registered if kernel.device_type == f"XLA_{device_type}_JIT"]


@functools.cache
def register_xla_kernels() -> None:
    """TensorFlow does so when it first compiles something."""
    with tf.init_scope():
        tf.function(lambda: None, jit_compile=True, autograph=False)()


def _function(op: tf.Operation, name: str) -> Any:
    graph = op.graph
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def _grappler_attributes() -> tuple[Any, ...]:
    """Without these, an eager call skips Grappler, which fuses a product with its bias and ReLU."""
    return "config_proto", context.context().function_call_options.config_proto_serialized


@contextlib.contextmanager
def _on_another_thread() -> Iterator[None]:
    """Runs the block's ops there, and waits for them."""
    context.context().executor.wait()
    other = executor.new_executor(enable_async=True)
    try:
        with context.executor_scope(other):
            yield
        other.wait()
    finally:
        other.clear_error()  # It would raise again when it is deleted.


class DirectCall:
    """Calls a concrete function with a flat list of tensors: its arguments, then its captures.

    `tf.function` takes longer to match its arguments than most programs take to run.
    """

    def __init__(self, trace: Trace, is_compiled: bool = True) -> None:
        self._attributes = None if is_compiled else _grappler_attributes()
        self.trace = trace
        self._name = trace.name.decode()
        self._count = len(trace.outputs)
        results = trace.structured_outputs
        flat = tf.nest.flatten(results)
        self._is_tensor = tf.is_tensor(results)
        self._has_run = False
        self._nones = [i for i, output in enumerate(flat) if output is None]
        self._is_flat = type(results) is list and not any(map(tf.nest.is_nested, results))

    def __call__(self, inputs: list[tf.Tensor], eager: bool, device: str = "") -> Nest:
        """`device` is a full name. Without it, the call runs on the current device."""
        if not eager:
            with tf.device(device) if device else contextlib.nullcontext():
                return self.trace._call_flat(inputs, [])
        if not self._has_run:  # Compiling here would fragment the heap, and slow every later call.
            self._has_run = True
            with _on_another_thread():
                return self(inputs, eager, device)
        # No gradient passes through a program, so an eager call need not be recorded either.
        current = context.context()
        device = device or current.device_name
        try:
            results = pywrap_tfe.TFE_Py_Execute(
                current._handle, device, self._name, inputs, self._attributes, self._count
            )
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        if not results or self._is_tensor:
            return results[0] if results else None
        for index in self._nones:
            results.insert(index, None)
        if self._is_flat:
            return results
        return tf.nest.pack_sequence_as(self.trace.structured_outputs, results)


class SavedString(tf.train.experimental.PythonState):
    """A constant string in a checkpoint. TensorFlow restores it before any tensor."""

    def _copy_trackable_to_cpu(self, object_map: dict[base.Trackable, base.Trackable]) -> None:
        """It never changes, so an asynchronous save needs no copy."""


class SavedTensors(base.Trackable):
    """Named tensors in a checkpoint, which two functions save and restore all at once."""

    def __init__(
        self,
        save: Callable[[], dict[str, tf.Tensor]],
        restore: Callable[[dict[str, tf.Tensor]], Nest] = lambda _: (),
        serialize: Callable[[], dict[str, tf.Tensor]] | None = None,
    ) -> None:
        """`serialize` replaces `save` where TensorFlow may want only the names, for a restore."""
        self._save = save
        self._restore = restore
        self._serialize = serialize or save
        self._copies: dict[str, tf.Variable] = {}

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return self._serialize()

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> tf.Operation:
        effects = tf.nest.flatten(self._restore(restored_tensors))
        return tf.group([effect for effect in effects if effect is not None])

    def _copy_trackable_to_cpu(self, object_map: dict[base.Trackable, base.Trackable]) -> None:
        """Keeps the tensors of this moment for an asynchronous save. The first call is eager."""
        tensors = self._save()
        with tf.device("CPU:0"):
            if self not in object_map:
                any_shape = tf.TensorShape(None)  # The tensors grow as a buffer fills.
                copies = {name: plain_variable(x, name, any_shape) for name, x in tensors.items()}
                object_map[self] = SavedTensors(lambda: {n: copies[n].read_value() for n in copies})
                object_map[self]._copies = copies
            for name, copy in object_map[self]._copies.items():
                copy.assign(tensors[name], read_value=False)


class SavedModule(tf.Module):
    """A module that chooses the parts which checkpoints and SavedModels see of it."""

    @abc.abstractmethod
    def _parts_to_save(self, for_checkpoint: bool) -> dict[str, base.Trackable]:
        """Returns them by name. Every save and every restore asks for these first."""

    @abc.abstractmethod
    def _part_to_restore(self, name: str, is_unknown: bool) -> base.Trackable | None:
        """Returns what is to take in a saved part, or None to leave that to TensorFlow.

        `is_unknown` says that a restore would then skip the part in silence.
        """

    def _trackable_children(
        self, save_type: base.SaveType = base.SaveType.CHECKPOINT, **kwargs: Any
    ) -> dict[str, base.Trackable]:
        own = self._parts_to_save(save_type == base.SaveType.CHECKPOINT)
        return {**own, **super()._trackable_children(save_type, **kwargs)}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> base.Trackable | None:
        found = super()._lookup_dependency(name, *args, **kwargs)
        is_restoring = bool(args)  # Only a restore passes the children that it has cached.
        own = self._part_to_restore(name, found is None and is_restoring)
        return found if own is None else own
