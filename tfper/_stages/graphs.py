"""Traces a function, and lists the ops of its graph that matter."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tfper._types import Nest, Trace
from tfper._xla import internals

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
BRANCHES = {"If", "StatelessIf"}
CASES = {"Case", "StatelessCase"}
LOOPS = {"While", "StatelessWhile"}
SUMMED_TYPES = tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32
"""Those that a `CrossReplicaSum` takes."""

_PROGRAM_PREFIX = "__inference_tfper_"
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_READS |= {"VarIsInitializedOp"}
_DENSE_WRITES = "Assign", "ResourceApply"
_SPARSE_WRITES = "ResourceScatter", "ResourceSparseApply", "ResourceStridedSliceAssign"
_WRITES_OF_GENERATORS = "Rng", "StatefulStandardNormal", "StatefulTruncated", "StatefulUniform"

LOCK = threading.RLock()
"""One thread at a time traces the user's code, since a first call may build layers and slots."""


def trace(
    name: str,
    function: Callable[..., Nest],
    specs: Sequence[tf.TensorSpec],
    for_xla: bool,
    scope: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    may_debug: bool = False,
) -> Trace:
    """Returns the concrete function for `specs`. With `may_debug`, `tf.debugging` may add checks.

    `scope` goes around the function, inside its graph.

    AutoGraph would double the time that this takes. So it is used only for a function that cannot
    do without, such as one with an `if` on a tensor.
    """

    def body(*inputs: tf.Tensor) -> Nest:
        with tf.variable_creator_scope(internals.create_eager_variable), scope():
            return function(*inputs)

    def attempt(autograph: bool) -> Trace:
        traced = tf.function(body, jit_compile=for_xla, autograph=autograph)
        with contextlib.nullcontext() if may_debug else internals.without_op_callbacks():
            return traced.get_concrete_function(*specs)

    body.__name__ = f"stage_{name}"
    try:
        return attempt(autograph=False)
    except TypeError:  # What `if`, `for` and `len` raise on a tensor.
        pass
    return attempt(autograph=True)


class Graph:
    """The ops that a traced function's results and effects need, in the order of its code."""

    def __init__(self, graph: tf.Graph) -> None:
        self.inputs: list[tf.Tensor] = graph.inputs
        self.outputs: list[tf.Tensor] = graph.outputs
        self._bodies: dict[tf.Operation, list[Graph]] = {}
        self.ops = self._needed(graph.get_operations())

    def bodies(self, op: tf.Operation) -> list["Graph"]:
        """Returns the graphs that a call, branch or loop runs. A buffer's programs stay closed."""
        if op not in self._bodies:
            names = [] if is_program(op) else function_names(op)
            self._bodies[op] = [Graph(internals.graph_of_function(op, name)) for name in names]
        return self._bodies[op]

    def within(self, op: tf.Operation) -> Iterator[tf.Operation]:
        """Yields the ops that `op` runs, at any depth."""
        for body in self.bodies(op):
            yield from body.walk()

    def walk(self) -> Iterator[tf.Operation]:
        """Yields all ops, at any depth."""
        for op in self.ops:
            yield op
            yield from self.within(op)

    def walk_with_inputs(self) -> Iterator[tuple[tf.Operation, list[tf.Tensor]]]:
        """Like `walk`. An input that a body is given is replaced by the outermost such tensor.

        Only that knows the shape of a variable.
        """
        for op in self.ops:
            yield from self.with_inputs(op)

    def with_inputs(self, op: tf.Operation) -> Iterator[tuple[tf.Operation, list[tf.Tensor]]]:
        """Yields the part of `walk_with_inputs` that is `op` and the ops that it runs."""
        yield op, list(op.inputs)
        for body in self.bodies(op):
            pairs = zip(reversed(body.inputs), reversed(op.inputs), strict=False)
            given = {inner.ref(): outer for inner, outer in pairs}
            for inner_op, inputs in body.walk_with_inputs():
                yield inner_op, [given.get(x.ref(), x) for x in inputs]

    def is_used(self, op: tf.Operation) -> bool:
        """Whether a result of `op` is needed, and not only its effect."""
        return bool(self.users[op]) or any(output.op is op for output in self.outputs)

    @functools.cached_property
    def users(self) -> dict[tf.Operation, list[tf.Operation]]:
        """The ops that take a result of each op."""
        users: dict[tf.Operation, list[tf.Operation]] = {op: [] for op in self.ops}
        for op in self.ops:
            for tensor in op.inputs:
                users.get(tensor.op, []).append(op)
        return users

    def _needed(self, ops: list[tf.Operation]) -> list[tf.Operation]:
        needed = {output.op for output in self.outputs} | set(filter(self._has_effect, ops))
        pending = list(needed)
        while pending:
            producers = {tensor.op for tensor in pending.pop().inputs} - needed
            needed |= producers
            pending += producers

        # The gradient of a loop gives the loop further inputs, which are made after it.
        ordered = dict.fromkeys(tensor.op for tensor in self.inputs)

        def place(op: tf.Operation) -> None:
            for tensor in op.inputs:
                if tensor.op not in ordered:
                    place(tensor.op)
            ordered[op] = None

        for op in ops:
            if op in needed:
                place(op)
        return list(ordered)[len(self.inputs) :]

    def _has_effect(self, op: tf.Operation) -> bool:
        if self.bodies(op):
            return any(map(self._has_own_effect, self.within(op)))
        return self._has_own_effect(op)

    @staticmethod
    def _has_own_effect(op: tf.Operation) -> bool:
        is_container = bool(function_names(op)) and not is_program(op)
        return op.op_def.is_stateful and not (is_container or op.type in _READS or is_random(op))


def function_names(op: tf.Operation) -> list[str]:
    """Returns the functions that a call, branch or loop runs. A loop has its condition first."""
    if op.type in CALLS:
        return [op.get_attr("f").name]
    if op.type in BRANCHES:
        return [op.get_attr("then_branch").name, op.get_attr("else_branch").name]
    if op.type in LOOPS:
        return [op.get_attr("cond").name, op.get_attr("body").name]
    if op.type in CASES:
        return [branch.name for branch in op.get_attr("branches")]
    return []


def is_program(op: tf.Operation) -> bool:
    """Whether `op` calls a program of a buffer, which is compiled and needs no checks."""
    return op.type in CALLS and op.get_attr("f").name.startswith(_PROGRAM_PREFIX)


def is_random(op: tf.Operation) -> bool:
    """Whether `op` draws from TensorFlow's hidden random state."""
    return op.op_def.is_stateful and any(attribute.name == "seed2" for attribute in op.op_def.attr)


def is_write(op: tf.Operation) -> bool:
    """Whether `op` itself changes a variable."""
    return op.type.startswith(_DENSE_WRITES + _SPARSE_WRITES + _WRITES_OF_GENERATORS)


def is_sparse_write(op: tf.Operation) -> bool:
    return op.type.startswith(_SPARSE_WRITES)


def is_sum(op: tf.Operation) -> bool:
    """Whether `op` adds up a value of all replicas."""
    return op.type == "CrossReplicaSum"


def copy_op(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Adds an op like `op` to the current graph. Its results have the shapes of the original's."""
    results = internals.copy_op(op, inputs, function_names(op))
    for old, new in zip(op.outputs, results, strict=True):
        internals.copy_static_type(old, new)
    return results


def inlined(captured: tf.Tensor) -> tf.Tensor:
    """Returns a captured tensor as a constant of the current graph, unless it is a handle.

    The host would otherwise send it to each replica at every call.
    """
    if not captured.dtype.is_numpy_compatible:
        return captured
    return tf.constant(captured.numpy(), captured.dtype)


def passes_through(body: Graph, index: int) -> bool:
    """Whether a loop's body returns one of its inputs unchanged."""
    result = body.outputs[index]
    while result.op.type == "Identity":
        result = result.op.inputs[0]
    return result is body.inputs[index]
