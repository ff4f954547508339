"""Importance weights, and priorities of sequences."""

import math
from collections.abc import Callable

import tensorflow as tf

from tfper._python import schedules
from tfper._types import TensorLike


def importance_weights(
    probabilities: TensorLike, beta: TensorLike | Callable[[], TensorLike]
) -> tf.Tensor:
    """Returns `probabilities ** -beta`, divided by the largest such value.

    Args:
      probabilities: `[B]`, the chance with which each row was drawn. A row of zero probability
        gets weight 0, takes no part in the maximum, and yields no NaN in value or gradient.
      beta: A number, tensor or variable, or a callable that returns one.
    """
    probabilities = as_float(probabilities)
    beta = schedules.value_of("beta", beta) if callable(beta) else beta
    beta = tf.cast(tf.convert_to_tensor(beta, dtype_hint=probabilities.dtype), probabilities.dtype)
    drawn = probabilities > 0
    logs = tf.math.log(tf.where(drawn, probabilities, 1))
    least = tf.reduce_min(tf.where(drawn, logs, logs.dtype.max))
    return tf.where(drawn, relative_weights(logs, tf.where(drawn, least, 0), beta), 0)


def relative_weights(logs: tf.Tensor, reference: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
    """Returns `(p / q) ** -beta` from the logarithms of `p` and `q`, whose ratio may overflow.

    The result is finite whatever `beta` is. NaN counts as 1, the full correction.
    """
    largest = float(logs.dtype.max)
    beta = tf.convert_to_tensor(beta, logs.dtype)
    beta = tf.where(tf.math.is_nan(beta), tf.ones_like(beta), beta)
    beta = tf.clip_by_value(beta, -largest, largest)
    return tf.exp(tf.minimum(beta * (reference - logs), math.floor(math.log(largest))))


def sequence_priority(
    errors: TensorLike, mask: TensorLike | None = None, eta: TensorLike = 0.9
) -> tf.Tensor:
    """Returns `eta * max + (1 - eta) * mean` of each sequence's absolute errors, as `[B]`.

    Args:
      errors: `[B, T]`.
      mask: `[B, T]`, false or zero for steps to leave out. A row without steps gets 0.
      eta: The share of the maximum, from 0 to 1.
    """
    errors = tf.abs(as_float(errors))
    if errors.shape.rank not in (2, None):
        raise ValueError(f"errors must have shape [B, T], not {errors.shape}.")
    if isinstance(eta, int | float) and not 0 <= eta <= 1:
        raise ValueError(f"eta must be from 0 to 1, not {eta}.")
    kept = tf.ones_like(errors, tf.bool) if mask is None else tf.cast(mask, tf.bool)
    if not kept.shape.is_compatible_with(errors.shape):
        raise ValueError(f"mask must have the shape of errors, {errors.shape}, not {kept.shape}.")
    errors = tf.where(kept, errors, 0)
    steps = tf.maximum(tf.reduce_sum(tf.cast(kept, errors.dtype), 1), 1)
    eta = tf.cast(tf.convert_to_tensor(eta, dtype_hint=errors.dtype), errors.dtype)
    return eta * tf.reduce_max(errors, 1) + (1 - eta) * tf.reduce_sum(errors, 1) / steps


def as_float(values: TensorLike) -> tf.Tensor:
    values = tf.convert_to_tensor(values)
    return values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
