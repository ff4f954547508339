"""The exponent of the importance weights."""

from typing import Any

import tensorflow as tf

from tfper._inputs import checks


class Beta:
    """A number, a variable or a callable. Held here, a variable stays out of checkpoints."""

    def __init__(self, source: Any) -> None:
        changes = callable(source) or isinstance(source, tf.Variable)
        self._source = source if changes else checks.non_negative("beta", source)

    def current(self) -> float | tf.Tensor:
        if isinstance(self._source, float):
            return self._source
        value = self._source() if callable(self._source) else self._source
        if not tf.is_tensor(value):
            value = checks.non_negative("beta", value)
        return tf.reshape(tf.cast(value, tf.float32), [])
