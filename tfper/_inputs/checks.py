"""Checks of arguments. Each error names the argument, and comes before anything is changed."""

import contextlib
import math
import numbers
import secrets
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._types import Size, TensorLike
from tfper._xla import ops

MAX_RESULT_BYTES = 2**35


def static(value: Any) -> Any:
    """Returns a scalar as a Python value, unless it is known only when the graph runs."""
    if isinstance(value, tf.Variable) and tf.executing_eagerly():
        value = value.numpy()
    elif tf.is_tensor(value):
        known = tf.get_static_value(value)
        value = value if known is None else known
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value


def positive_int(name: str, value: object) -> int:
    return int_from(1, name, value)


def int_from(least: int, name: str, value: Any) -> int:
    if type(value) is not int:
        value = static(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be a Python integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def count(name: str, value: Any) -> Size:
    """Like `positive_int`, but it may be known only when the graph runs."""
    if type(value) is int or not tf.is_tensor(static(value)):
        return positive_int(name, value)
    if not value.dtype.is_integer:
        raise TypeError(f"{name} must be an integer, not {value.dtype.name}.")
    with require(value > 0, f"{name} must be at least 1."):
        value = tf.minimum(tf.cast(tf.reshape(value, []), tf.int64), tf.int32.max)
        return tf.cast(value, tf.int32)


def non_negative(name: str, value: object) -> float:
    value = static(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) <= tf.float32.max.item():
        raise ValueError(f"{name} must be finite and at least 0, not {value}.")
    return float(value)


def fraction(name: str, value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """Returns a scalar from 0 to 1 as a tensor. Under XLA, a value out of range is clipped."""
    known = static(value)
    if not tf.is_tensor(known):
        if isinstance(known, bool) or not isinstance(known, numbers.Real):
            raise TypeError(f"{name} must be one number, not {known!r}.")
        if not 0 <= float(known) <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {known}.")
        return tf.constant(float(known), dtype)
    scalar = tf.reshape(reals(name, value, dtype), [])
    with require((scalar >= 0) & (scalar <= 1), f"{name} must be from 0 to 1."):
        return tf.clip_by_value(scalar, 0, 1)


def seed(name: str, value: object) -> int:
    """Returns an int64. For None it is drawn, and so follows `tf.random.set_seed`."""
    if value is None:
        with tf.init_scope():
            if tf.executing_eagerly():
                return int(tf.random.uniform([], maxval=np.int64(tf.int64.max), dtype=tf.int64))
            seeds = tf.compat.v1.get_seed(None)  # A session's graph cannot be run from here.
        return secrets.randbits(63) if None in seeds else seeds[0] << 31 | seeds[1]
    value = static(value)
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an integer or None, not {value!r}.")
    return (value + 2**63) % 2**64 - 2**63


def seed_pair(value: TensorLike) -> tf.Tensor:
    """Returns the argument `seed` of a stateless random op."""
    pair = integers("seed", value)
    if not pair.shape.is_compatible_with([2]):
        raise ValueError(f"seed must be a pair of integers such as [3, 0], not {pair}.")
    return tf.ensure_shape(pair, [2])


def choice(name: str, value: object, choices: Collection[Any]) -> Any:
    """Returns the one of `choices` that equals `value`."""
    choices = tuple(choices)
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return choices[choices.index(value)]


def integers(name: str, values: TensorLike) -> tf.Tensor:
    """Returns integers of any type, in a tensor, an array or lists, as an int64 tensor."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], bool | np.bool_):
        raise TypeError(f"{name} must be integers, not bool. For a mask, use np.flatnonzero.")
    values = _to_tensor(name, values, tf.int64)
    if not values.dtype.is_integer:
        raise TypeError(f"{name} must be integers, not {values.dtype.name}.")
    return _cast(values, tf.int64)


def broadcast(keys: TensorLike, name: str, values: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns keys, and the integers of the argument `name`, as int64 tensors of one shape."""
    keys = integers("keys", keys)
    values = integers(name, values)
    try:
        shape = tf.broadcast_static_shape(keys.shape, values.shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {values.shape}, but must broadcast against keys, {keys.shape}."
        ) from None
    if not shape.is_fully_defined():
        shape = tf.broadcast_dynamic_shape(tf.shape(keys), tf.shape(values))
    return tf.broadcast_to(keys, shape), tf.broadcast_to(values, shape)


def reals(name: str, values: TensorLike, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Returns real numbers of any type as a tensor of `dtype`. Finite ones stay finite."""
    values = _to_tensor(name, values, tf.float64)
    if not (values.dtype.is_floating or values.dtype.is_integer):
        raise TypeError(f"{name} must be real numbers, not {values.dtype.name}.")
    if values.dtype == tf.float64 != dtype:
        clipped = tf.clip_by_value(values, dtype.min, dtype.max)
        values = tf.where(tf.abs(values) < math.inf, clipped, values)
    return _cast(values, dtype)


def one_for_each(name: str, values: tf.Tensor, others: str, like: tf.Tensor) -> tf.Tensor:
    """Returns `values` as a vector. They have the shape of `like`, or one more axis of size 1."""
    shape = like.shape
    fits = values.shape.is_compatible_with
    if shape.rank is not None and not (fits(shape) or fits([*shape, 1])):
        raise ValueError(
            f"{name} has shape {values.shape}, but needs one value for each of the {others}: shape "
            f"{shape}. Reduce any other axis first, as tfper.sequence_priority does."
        )
    if tf.executing_eagerly() or (shape.is_fully_defined() and values.shape.is_fully_defined()):
        return vector(values)
    is_alike = tf.equal(tf.size(values), tf.size(like))
    with require(is_alike, f"{name} and {others} differ in length."):
        return tf.reshape(values, [tf.size(like)])


def for_each_frame(name: str, values: Any, like: tf.Tensor | np.ndarray) -> tf.Tensor | np.ndarray:
    """Returns real numbers shaped like two axes of `like`. In eager mode an array stays one."""
    is_array = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
    if not (is_array and tf.executing_eagerly()):
        values = reals(name, values)
    shape = tf.TensorShape(like.shape)[:2]
    if not shape.is_compatible_with(values.shape):
        raise ValueError(f"{name} has shape {values.shape}, but needs {shape}: one for each frame.")
    return values if isinstance(values, np.ndarray) else tf.ensure_shape(values, shape)


def size_of(values: tf.Tensor | np.ndarray, axis: int) -> Size:
    size = tf.TensorShape(values.shape).as_list()[axis]
    return tf.shape(values)[axis] if size is None else size


def vector(values: tf.Tensor) -> tf.Tensor:
    return values if values.shape.rank == 1 else tf.reshape(values, [-1])


def shaped_like(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undoes `vector`, on the first axis of `values`."""
    if like.shape.rank == 1:
        return values
    rest = values.shape.as_list()[1:]
    result = tf.reshape(values, tf.concat([tf.shape(like), tf.constant(rest, tf.int32)], 0))
    return ops.with_shape(result, like.shape.concatenate(rest))


def result_fits(name: str, rows: Size, row_bytes: int) -> contextlib.AbstractContextManager[None]:
    """Refuses an absurd result. A program that runs out of memory corrupts what it writes."""
    most = MAX_RESULT_BYTES // max(row_bytes, 1)
    if isinstance(rows, int) and rows <= most:
        return contextlib.nullcontext()
    message = (
        f"{name} asks for more than 2^35 bytes, at {row_bytes:,} for each row. Ask for at most "
        f"{most:,} rows in a call."
    )
    if isinstance(rows, int):
        raise ValueError(message)
    return require(tf.cast(rows, tf.int64) <= most, message)


@contextlib.contextmanager
def require(condition: tf.Tensor, message: str | tf.Tensor) -> Iterator[None]:
    """Raises `InvalidArgumentError` before the block runs, unless `condition` holds.

    XLA drops the check, so the block must be safe without it.
    """
    if not tf.executing_eagerly():
        with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
            yield
    elif condition:
        yield
    else:
        raise tf.errors.InvalidArgumentError(None, None, message)


def _to_tensor(name: str, values: TensorLike, python_dtype: tf.DType) -> tf.Tensor:
    if isinstance(values, tf.Tensor):
        return values
    try:
        hint = None if hasattr(values, "dtype") else python_dtype
        return tf.convert_to_tensor(values, dtype_hint=hint)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor, array or list of numbers: {error}") from None


def _cast(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return values if values.dtype == dtype else tf.cast(values, dtype)
