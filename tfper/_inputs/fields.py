"""The fields of a frame: a nest of specs as a flat list, and items checked against it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._math import bits

_Path = tuple[Any, ...]


class Fields:
    """A `data_spec`, flattened in the order of `tf.nest`."""

    def __init__(self, data_spec: Any) -> None:
        self._structure = data_spec
        leaves = list(_walk(data_spec, data_spec, ()))
        if not leaves:
            raise ValueError("data_spec has no fields. Give at least one tf.TensorSpec.")
        self.paths = [path for path, _ in leaves]
        self.specs = [_storable(_name("data_spec", path), spec) for path, spec in leaves]
        self.num_bytes = sum(map(bits.num_bytes, self.specs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fields) and self.describe() == other.describe()

    def __hash__(self) -> int:
        return hash(tuple(self.describe()))

    def describe(self) -> list[str]:
        return [
            f"{'/'.join(map(str, path))}: {spec.dtype.name}{spec.shape.as_list()}"
            for path, spec in zip(self.paths, self.specs, strict=True)
        ]

    def leaves(self, items: Any) -> list[Any]:
        """Flattens `items` as deep as the spec goes, so a leaf may be a list."""
        return [leaf for _, leaf in _walk(self._structure, items, ())]

    def flatten(self, items: Any, batch_size: int) -> list[tf.Tensor]:
        """Returns `items` as tensors of the fields' types, each with a batch axis."""
        return [
            _convert(path, leaf, spec, batch_size)
            for path, leaf, spec in zip(self.paths, self.leaves(items), self.specs, strict=True)
        ]

    def pack(self, values: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(self._structure, values)


def _walk(spec: Any, items: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if not tf.nest.is_nested(spec):
        yield path, items
        return
    wanted, given = _children(spec), _children(items)
    if given is None or wanted is None or wanted.keys() != given.keys():
        found = f"the fields {list(given)}" if given is not None else type(items).__name__
        raise ValueError(
            f"{_name('items', path)} must be nested like data_spec, with the fields "
            f"{list(wanted or ())}, not {found}."
        )
    for key, child in wanted.items():
        yield from _walk(child, given[key], (*path, key))


def _children(nest: Any) -> dict[Any, Any] | None:
    if isinstance(nest, Mapping):
        return {key: nest[key] for key in sorted(nest)}
    if hasattr(nest, "_fields"):
        return dict(zip(nest._fields, nest, strict=True))
    if hasattr(nest, "__attrs_attrs__"):
        return {field.name: getattr(nest, field.name) for field in nest.__attrs_attrs__}
    return dict(enumerate(nest)) if isinstance(nest, list | tuple) else None


def _name(root: str, path: _Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def _storable(name: str, spec: Any) -> tf.TensorSpec:
    if not isinstance(spec, tf.TensorSpec):
        raise TypeError(f"{name} must be a tf.TensorSpec, not {type(spec).__name__}.")
    dtype = spec.dtype
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex):
        raise ValueError(f"{name} has dtype {dtype.name}, which XLA cannot store. Use numbers.")
    if not spec.shape.is_fully_defined():
        raise ValueError(f"{name} has the unknown shape {spec.shape}. Pad it to a fixed one.")
    return tf.TensorSpec(spec.shape, dtype)


def _convert(path: _Path, value: Any, spec: tf.TensorSpec, batch_size: int) -> tf.Tensor:
    if not isinstance(value, tf.Tensor):
        value = _to_tensor(_name("items", path), value, spec.dtype)
    if value.dtype != spec.dtype:
        raise _wrong_dtype(_name("items", path), value.dtype.name, spec.dtype)
    shape = [batch_size, *spec.shape.as_list()]
    if value.shape.rank is not None and value.shape.as_list() == shape:
        return value
    if not value.shape.is_compatible_with(shape):
        raise ValueError(
            f"{_name('items', path)} has shape {value.shape}, but needs {tuple(shape)}: a batch "
            f"axis of {batch_size} environments, then the spec's shape."
        )
    return tf.ensure_shape(value, shape)


def _to_tensor(name: str, value: Any, dtype: tf.DType) -> tf.Tensor:
    """Casts arrays and lists to `dtype`, provided that this loses nothing but precision."""
    try:
        if not isinstance(value, np.ndarray) and any(map(tf.is_tensor, tf.nest.flatten(value))):
            return tf.convert_to_tensor(value, dtype_hint=dtype)
        array = np.asarray(value)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise ValueError(f"{name} must be an array of {dtype.name}: {error}") from None
    if array.dtype == dtype.as_numpy_dtype:
        return tf.constant(array)
    kinds = "iufc" if dtype.is_complex else "iuf" if dtype.is_floating else "iu"
    if dtype.is_bool or array.dtype.kind not in kinds:
        raise _wrong_dtype(name, array.dtype.name, dtype)
    cast = array.astype(dtype.as_numpy_dtype)
    if dtype.is_integer and not np.array_equal(cast, array):
        raise ValueError(f"{name} has values outside the range of {dtype.name}. Widen the spec.")
    return tf.constant(cast)


def _wrong_dtype(name: str, found: str, dtype: tf.DType) -> TypeError:
    return TypeError(f"{name} has dtype {found}, but the spec says {dtype.name}. Cast it first.")
