"""Compiles a function that uses a user's variables for one device, wherever those variables lie.

XLA reaches only the variables of the device that it runs on. But TF-Agents keeps its default step
counter on the host, and a schedule for `beta` may read a variable on the agent's device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfper._xla import internals


def device_of(variables: Sequence[Any]) -> str:
    """Returns the device of a model's weights. Its counters may lie elsewhere."""
    return max(variables, key=lambda x: (x.dtype.is_floating, x.shape.num_elements())).device


class CompiledOnDevice:
    """Calls `function` as one XLA program on `device`, with less overhead than a `tf.function`.

    It is traced at the first call. All calls must pass tensors of the same shapes and types.

    A variable on another device is replaced by a copy, which is refreshed before each call. If the
    function assigns it, it is copied back afterwards.
    """

    def __init__(self, function: Callable[..., Any], device: str, counter: Any = None) -> None:
        """`device` is a full name. `counter` is a variable, and the amount that each call adds.

        If that lies on another device, a call adds there, so that the host waits for no copy.
        """
        self._function, self._device, self._counter = function, device, counter
        self._call: internals.DirectCall | None = None
        self._has_nests = False
        self._captures: list[tf.Tensor] = []
        self._copies: list[tuple[tf.Variable, tf.Variable]] = []
        self._assigned: list[tuple[tf.Variable, tf.Variable]] = []

    def __call__(self, *arguments: Any) -> Any:
        """Takes tensors, or nests of them."""
        self._call = self._call or self._trace(arguments)
        for variable, copy in self._copies:
            copy.assign(variable.read_value(), read_value=False)
        inputs = tf.nest.flatten(arguments) if self._has_nests else [*arguments]
        results = self._call(inputs + self._captures, tf.executing_eagerly(), self._device)
        for variable, copy in self._assigned:
            if self._counter and variable is self._counter[0]:
                with tf.device(variable.device):
                    variable.assign_add(self._counter[1], read_value=False)
            else:
                variable.assign(copy.read_value(), read_value=False)
        return results

    def _trace(self, arguments: Any) -> internals.DirectCall:
        self._has_nests = any(map(tf.nest.is_nested, arguments))
        outline = tf.nest.map_structure(lambda _: None, arguments)
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(arguments)]

        def body(*inputs: tf.Tensor) -> Any:
            return self._function(*tf.nest.pack_sequence_as(outline, inputs))

        body.__name__ = f"tfper_{getattr(self._function, '__name__', 'step')}"
        with tf.device(self._device):
            trace = tf.function(body, jit_compile=True).get_concrete_function(*specs)
        variables, assigned = internals.variables_of(trace)
        with tf.init_scope(), tf.device(self._device):
            used = {id(x): variables[id(x)] for x in trace.captured_inputs if id(x) in variables}
            local = {i: self._local_handle(x, i in assigned) for i, x in used.items()}
        self._captures = [local.get(id(x), x) for x in trace.captured_inputs]
        return internals.DirectCall(trace)

    def _local_handle(self, variable: tf.Variable, is_assigned: bool) -> tf.Tensor:
        """Returns the handle of the variable, or of a copy if it lies on another device."""
        if variable.device == self._device:
            return variable.handle
        copy = internals.plain_variable(variable.read_value(), "copy")
        if copy.device != self._device:
            raise TypeError(
                f"The step uses the {variable.dtype.name} variable {variable.name!r}, which "
                f"TensorFlow cannot put on {self._device}. Make it with dtype=tf.int64."
            )
        self._copies.append((variable, copy))
        self._assigned += [(variable, copy)] * is_assigned
        return copy.handle
