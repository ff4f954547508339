"""Checks the value of one field against its spec. `name` is what error messages call it."""

from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfper._types import Nest, TensorLike

Leaf: TypeAlias = tf.Tensor | np.ndarray

_ALWAYS_FINITE = 65504
"""The largest float16. Every floating type holds the numbers up to it."""


def check_shape(name: str, leaf: Leaf, outer: list[int | None], inner: list[int]) -> Leaf:
    shape = outer + inner
    given = leaf.shape if isinstance(leaf, np.ndarray) else None
    if given is not None and len(given) == len(shape):
        if all(wanted in (None, size) for wanted, size in zip(shape, given, strict=True)):
            return leaf
    elif leaf.shape == shape and None not in shape:
        return leaf
    if not tf.TensorShape(leaf.shape).is_compatible_with(shape):
        if not outer:
            raise ValueError(f"{name} has shape {leaf.shape}, but needs {tuple(shape)}.")
        rows = "" if outer[0] is None else f" of {outer[0]} environments"
        steps = ", a time axis of one length in all fields" if len(outer) > 1 else ""
        raise ValueError(
            f"{name} has shape {leaf.shape}, but needs {tuple(shape)}: a batch "
            f"axis{rows}{steps}, then the spec's shape."
        )
    return leaf if tf.TensorShape(leaf.shape).is_fully_defined() else tf.ensure_shape(leaf, shape)


def check_type(name: str, value: Any, dtype: tf.DType) -> Leaf:
    """Accepts arrays and lists that can be cast to `dtype`. Finite values must fit its range."""
    if type(value) is not np.ndarray and not isinstance(value, tf.Tensor):
        value = _to_leaf(name, value, dtype)
    if not isinstance(value, np.ndarray):
        if value.dtype != dtype:
            raise _wrong_dtype(name, value.dtype.name, dtype)
    elif value.dtype != dtype.as_numpy_dtype and value.size:
        _check_kind(name, value.dtype, dtype)
        if not _fits(value, dtype):
            raise ValueError(f"{name} is outside the range of {dtype.name}. Widen the spec.")
    return value


def _check_kind(name: str, given: np.dtype, dtype: tf.DType) -> None:
    """Refuses a cast that changes more than range and precision, as from float to integer."""
    kinds = "iufc" if dtype.is_complex else "iuf" if dtype.is_floating else "iu"
    if dtype.is_bool or given.kind not in kinds:
        raise _wrong_dtype(name, given.name, dtype)


def _fits(values: np.ndarray, dtype: tf.DType) -> bool:
    """Whether a cast keeps every integer as it is, and every finite number finite."""
    if dtype.is_integer:
        return dtype.min <= int(values.min()) <= int(values.max()) <= dtype.max
    if values.dtype.kind == "c":
        return _fits(values.real, dtype) and _fits(values.imag, dtype)
    extremes = values.ravel().tolist() if values.size <= 16 else [values.min(), values.max()]
    if all(abs(float(value)) <= _ALWAYS_FINITE for value in extremes):
        return True
    finite = np.isfinite(values)
    extremes = [values.min(where=finite, initial=0), values.max(where=finite, initial=0)]
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.array(extremes).astype(dtype.real_dtype.as_numpy_dtype)).all())


def _to_leaf(name: str, value: Nest, dtype: tf.DType) -> Leaf:
    """Returns a list or variable as an array, or as a tensor if it is or holds one."""

    def check_element(element: TensorLike) -> tf.Tensor:
        if tf.executing_eagerly() or not tf.is_tensor(element):
            array = np.asarray(check_type(name, np.asarray(element), dtype))
            return tf.constant(array.astype(dtype.as_numpy_dtype))
        element = tf.convert_to_tensor(element)
        if element.dtype != dtype:
            _check_kind(name, np.dtype(element.dtype.as_numpy_dtype), dtype)
        return tf.cast(element, dtype)

    has_tensors = any(map(tf.is_tensor, tf.nest.flatten(value)))
    if has_tensors and tf.nest.is_nested(value):  # TensorFlow would cast the elements unchecked.
        value = tf.nest.map_structure(check_element, value)
    try:
        return tf.convert_to_tensor(value) if has_tensors else np.asarray(value)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise ValueError(f"{name} must be an array of {dtype.name}: {error}") from None


def _wrong_dtype(name: str, found: str, dtype: tf.DType) -> TypeError:
    return TypeError(f"{name} has dtype {found}, but the spec says {dtype.name}. Cast it first.")
