"""Runs a function that uses a user's variables on one device, wherever those variables lie.

XLA reaches only the variables of the device that it runs on. But TF-Agents keeps its default step
counter on the host, and a schedule for `beta` may read a variable on the agent's device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfper._stages import graphs
from tfper._xla import internals, tuning


class Counter(NamedTuple):
    """A variable to which each call is known to add the same amount."""

    variable: tf.Variable
    amount: int


class _Copy(NamedTuple):
    original: tf.Variable
    local: tf.Variable
    is_assigned: bool


def require_on(device: str, variable: tf.Variable, name: str) -> None:
    """Raises unless a variable that was made for `device` lies there. It is `name` to the user."""
    if variable.device != device:
        raise TypeError(
            f"The step uses the {variable.dtype.name} variable {name!r}, which TensorFlow cannot "
            f"put on {device}. Make it with dtype=tf.int64."
        )


class DeviceFunction:
    """Calls a function of tensors on one device, with less overhead than a `tf.function`.

    A variable on another device is replaced by a copy, which is refreshed before each call. If the
    function assigns it, it is copied back afterwards.
    """

    def __init__(
        self,
        function: Callable[..., list[tf.Tensor]],
        specs: Sequence[tf.TensorSpec],
        device: str,
        xla: bool,
        counter: Counter | None = None,
    ) -> None:
        """`device` is a full name.

        An eager call does not copy `counter` back from an accelerator, for which the host would
        have to wait. It adds to the original.
        """
        self._device = device
        self._counter = None if tuning.for_device(device).on_cpu else counter
        with tf.device(device):
            trace = graphs.trace("program", function, specs, xla)
        self._call = internals.DirectCall(trace, is_compiled=xla)

        variables = internals.variables_of(trace)
        assigned = internals.assigned_by(trace)
        foreign = {key: x for key, x in variables.items() if x.device != device}
        copies = {key: self._copy(x, key in assigned) for key, x in foreign.items()}
        self._copies = list(copies.values())
        self._captures = [
            copies[id(x)].local.handle if id(x) in copies else x for x in trace.captured_inputs
        ]

    def __call__(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        eager = tf.executing_eagerly()
        for copy in self._copies:
            copy.local.assign(copy.original.read_value(), read_value=False)
        results = self._call(inputs + self._captures, eager, self._device)
        for copy in self._copies:
            if copy.is_assigned:
                self._copy_back(copy, self._counter if eager else None)
        return results or []

    def _copy(self, variable: tf.Variable, is_assigned: bool) -> _Copy:
        with tf.init_scope(), tf.device(self._device):
            local = internals.plain_variable(variable.read_value(), "copy")
        require_on(self._device, local, variable.name)
        return _Copy(variable, local, is_assigned)

    @staticmethod
    def _copy_back(copy: _Copy, counter: Counter | None) -> None:
        if counter and copy.original is counter.variable:
            with tf.device(copy.original.device):
                copy.original.assign_add(counter.amount, read_value=False)
        else:
            copy.original.assign(copy.local.read_value(), read_value=False)
