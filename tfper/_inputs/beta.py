"""The exponent of the importance weights."""

import inspect
from typing import Any

import tensorflow as tf

from tfper._inputs import checks
from tfper._python import schedules


class Beta:
    """A number, a variable or a callable. Held here, a variable stays out of checkpoints."""

    def __init__(self, source: Any) -> None:
        changes = callable(source) or hasattr(source, "assign")  # Keras has its own variables.
        try:
            if callable(source):
                inspect.signature(source).bind()
        except ValueError:  # Some built-in functions have no signature.
            pass
        except TypeError:
            raise TypeError(
                "beta is called without arguments, but this one needs some. For a schedule, pass "
                "beta=lambda: schedule(agent.train_step_counter)."
            ) from None
        self._source = source if changes else checks.non_negative("beta", source)

    def follows(self, schedule: object) -> bool:
        """Whether this is the variable or callable that it was made with."""
        is_same_method = inspect.ismethod(schedule) and schedule == self._source
        return schedule is self._source or is_same_method

    def current(self) -> float | tf.Tensor:
        if isinstance(self._source, float):
            return self._source
        value = schedules.value_of("beta", self._source) if callable(self._source) else self._source
        if hasattr(value, "assign"):
            value = tf.convert_to_tensor(value)
        elif not tf.is_tensor(value):
            value = checks.non_negative("beta", value)
        return tf.reshape(tf.cast(value, tf.float32), [])
