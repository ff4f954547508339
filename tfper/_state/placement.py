"""Where an owner's variables lie, and how its programs reach them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from tfper._xla import programs, tuning
from tfper._xla.programs import Program
from tfper._xla.sizes import Sizes
from tfper._xla.variables import Cell, Variables

Owner = TypeVar("Owner", bound=programs.Owner)
Arguments = dict[str, Any]


class Placement(Generic[Owner]):
    """One shard, on the device that was current when it was built. `Replicas` has several."""

    count = 1
    """The number of shards, on all workers."""

    def __init__(self, build: Callable[[Variables], Owner]) -> None:
        self.device = self._find_device()
        self.owner = build(Variables(tuning.for_device(self.device)))
        self.variables = {n: self._create(cell) for n, cell in self.owner.variables.held.items()}
        self.sizes = Sizes()
        self._programs = programs.Programs(self.owner)

    @property
    def reach(self) -> int:
        """The number of shards on which `run_each` would now run."""
        return 1

    def require_one_shard(self, method: str) -> None:
        """Raises unless the caller stands on one shard, as `run` needs."""

    def run(self, program: Program, **arguments: Any) -> Any:
        """Runs a program on the caller's shard."""
        with tf.device(self.device):
            return self._programs.call(program, self._handles, arguments)

    def run_padded(self, program: Program, **vectors: tf.Tensor) -> Any:
        """Like `run`, for vectors of one length that changes from call to call."""
        return self.sizes.padded(lambda **padded: self.run(program, **padded), **vectors)

    def run_each(
        self, program: Program, split: Arguments | None = None, **arguments: Any
    ) -> list[Any]:
        """Runs a program on each shard in reach. Each gets its part of the tensors in `split`."""
        return [self.run(program, **(split or {}), **arguments)]

    def run_jointly(
        self, first: Program, arguments: Arguments, second: Program, **later: Any
    ) -> Any:
        """Runs an operation in which every shard must know something of all the others.

        Args:
          first: Takes the shard's number as `replica`. Returns a result, and a finite float32 row.
          arguments: The others of `first`.
          second: Takes that result, and the rows of all shards, stacked. It uses no variable.
          **later: The others of `second`.
        """
        return self.run(_alone, first=first, arguments=arguments, second=second, later=later)

    def parts(self, name: str) -> Sequence[tf.Variable]:
        """A variable's part on each of this worker's shards."""
        return [self.variables[name]]

    def overwrite(self, part: tf.Variable, value: tf.Tensor) -> Any:
        """Assigns a value from the host. An accelerator first lets go of the old one."""
        part.shape.assert_is_compatible_with(value.shape)
        with tf.device(part.device):
            if tf.executing_eagerly() and not self.owner.variables.tuning.on_cpu:
                tf.raw_ops.AssignVariableOp(resource=part.handle, value=tf.constant([], part.dtype))
            return tf.raw_ops.AssignVariableOp(resource=part.handle, value=value)

    def local_ids(self) -> list[int]:
        """The numbers of this worker's shards."""
        return [0]

    def collect(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the parts of all shards, given this worker's. All workers must call it."""
        return list(parts)

    @functools.cached_property
    def _handles(self) -> list[tf.Tensor]:
        return [variable.handle for variable in self.variables.values()]

    def _find_device(self) -> str:
        with tf.init_scope():
            return tf.fill([1], 0.0).device

    def _create(self, cell: Cell) -> tf.Variable:
        with tf.init_scope():
            return plain_variable(self._fill(cell), cell.name)

    def _fill(self, cell: Cell) -> tf.Tensor:
        """Returns a cell's initial value on the current device, which never holds it twice."""
        if self.owner.variables.tuning.on_cpu:
            return cell.filled()
        # Only XLA can fill uint32 on a GPU, and on a TPU a bitcast after the fill would be a copy.
        return _compiled_fill(cell.shape, cell.dtype)(cell.element())


def plain_variable(initial: Any, name: str) -> tf.Variable:
    """Returns one variable on the current device. `tf.Variable` would let a strategy mirror it."""
    return resource_variable_ops.ResourceVariable(initial, trainable=False, name=name)


@functools.lru_cache(maxsize=256)
def _compiled_fill(shape: tuple[int, ...], dtype: tf.DType) -> Callable[[Any], tf.Tensor]:
    def tfper_fill(element: tf.Tensor) -> tf.Tensor:
        return tf.broadcast_to(element, tf.constant(shape, tf.int32))

    function = tf.function(tfper_fill, jit_compile=True, autograph=False)
    return function.get_concrete_function(tf.TensorSpec(None, dtype))


def _alone(owner: Any, first: Program, arguments: Arguments, second: Program, later: Any) -> Any:
    result, row = first(owner, replica=0, **arguments)
    return second(result, row[None], **later)
