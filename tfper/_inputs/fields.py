"""The fields of a frame: a nest of specs as a flat list, and items checked against it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfper._inputs.leaves import Leaf, check_shape, check_type
from tfper._inputs.packing import Packer
from tfper._math import bits
from tfper._types import FieldName, Nest

Path = tuple[Any, ...]


class Fields:
    """A `data_spec`, flattened in the order of `tf.nest`."""

    def __init__(self, data_spec: Nest, argument: str = "items") -> None:
        """Error messages call what is checked against the spec `argument`."""
        refuse_spaces(data_spec)
        self._argument = argument
        self._structure = tf.nest.map_structure(lambda spec: spec, data_spec)  # A copy.
        leaves = list(walk(data_spec, data_spec, (), "data_spec"))
        if not leaves:
            raise ValueError("data_spec has no fields. Give at least one tf.TensorSpec.")
        self.paths = [path for path, _ in leaves]
        self.specs = [_storable(name_of("data_spec", path), spec) for path, spec in leaves]
        is_dict = isinstance(data_spec, Mapping)
        is_flat = is_dict and self.paths == [(name,) for name in sorted(data_spec)]
        self._names = dict.fromkeys(path[0] for path in self.paths) if is_flat else None
        self._labels = [name_of(argument, path) for path in self.paths]
        self._dtypes = [np.dtype(spec.dtype.as_numpy_dtype) for spec in self.specs]
        self._shapes = [spec.shape.as_list() for spec in self.specs]
        self.packer = Packer(self.specs)
        self.num_bytes = sum(map(bits.num_bytes, self.specs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fields) and self.describe() == other.describe()

    def __hash__(self) -> int:
        return hash(tuple(self.describe()))

    def spec(self) -> Nest:
        """Returns a copy of the nest of specs."""
        return self.unflatten(tf.nest.flatten(self._structure))

    def has_lists(self) -> bool:
        """Whether any part of the nest is a list."""
        parents = {path[:depth] for path in self.paths for depth in range(len(path))}
        return any(isinstance(self._nest_at(path), list) for path in parents)

    def float64_names(self) -> list[str]:
        """Returns what error messages call the fields of float64 or complex128."""
        pairs = zip(self.paths, self.specs, strict=True)
        return [name_of("data_spec", p) for p, spec in pairs if spec.dtype.real_dtype == tf.float64]

    def describe(self) -> list[str]:
        """Returns a line for each field, with its path, type and shape."""
        pairs = zip(self.paths, self.specs, strict=True)
        return [f"{'/'.join(map(str, p))}: {x.dtype.name}{x.shape.as_list()}" for p, x in pairs]

    def index_of(self, argument: str, name: FieldName) -> int:
        """Returns the index of the one field that a name or path stands for."""
        path = as_path(name)
        if path not in self.paths:
            raise ValueError(f"{argument} is {name!r}, but must be one of {self._choices()}.")
        return self.paths.index(path)

    def select(self, names: Iterable[FieldName] | None) -> tuple[int, ...] | None:
        """Returns the indices of all fields at or below some names or paths. None stays None."""
        if names is None:
            return None
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise TypeError(f"fields must be a list of names or paths, such as [{names!r}].")
        selected: set[int] = set()
        for name in names:
            start = as_path(name)
            if self._nest_at(start) is None:
                raise ValueError(f"fields has {name!r}, but data_spec has only {self._choices()}.")
            selected |= {i for i, path in enumerate(self.paths) if path[: len(start)] == start}
        return tuple(sorted(selected))

    def without(self, names: set[str], indices: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """Returns `indices`, where None stands for all, less the fields under top-level `names`."""
        if not names:
            return indices
        indices = tuple(range(len(self.paths))) if indices is None else indices
        return tuple(i for i in indices if self.paths[i][0] not in names)

    def bytes_of(self, indices: Iterable[int] | None) -> int:
        """Returns the size of some fields of a frame, or for None of all."""
        if indices is None:
            return self.num_bytes
        return sum(bits.num_bytes(self.specs[i]) for i in indices)

    def leaves(self, items: Nest) -> list[Any]:
        """Flattens `items` as deep as the spec goes, so a leaf may be a list."""
        if self.paths == [()]:
            return [items]
        if type(items) is dict and self._names is not None and items.keys() == self._names.keys():
            return [items[name] for name in self._names]
        return [leaf for _, leaf in walk(self._structure, items, (), self._argument)]

    def check(self, items: Nest, outer: Sequence[int | None]) -> list[Leaf]:
        """Returns the fields of `items` as tensors or arrays, neither copied nor cast.

        `outer` has the sizes of the batch axis and any time axis. All fields must agree on a None.
        """
        return self.check_leaves(self.leaves(items), outer)

    def check_leaves(self, leaves: list[Any], outer: Sequence[int | None]) -> list[Leaf]:
        """Like `check`, for items that are flattened already."""
        checked = []
        for i, leaf in enumerate(leaves):
            if type(leaf) is not np.ndarray or leaf.dtype != self._dtypes[i]:
                leaf = check_type(self._labels[i], leaf, self.specs[i].dtype)
            if type(leaf) is not np.ndarray or leaf.shape != (*outer, *self._shapes[i]):
                leaf = check_shape(self._labels[i], leaf, list(outer), self._shapes[i])
            if None in outer:
                sizes = leaf.shape if isinstance(leaf, np.ndarray) else leaf.shape.as_list()
                outer = sizes[: len(outer)]
            checked.append(leaf)
        return checked

    def with_batch_axis(self, item: Nest) -> Nest:
        """Checks one item, and returns it as a batch of one."""
        return self.unflatten([leaf[None] for leaf in self.check(item, [])])

    def zeros(self, *outer: int) -> list[np.ndarray]:
        """Returns an array for each field, with leading axes of these sizes."""
        return [np.zeros([*outer, *s], d) for s, d in zip(self._shapes, self._dtypes, strict=True)]

    def part(self, name: FieldName, argument: str) -> "Part":
        """Returns the fields under a name or path."""
        found = self._nest_at(as_path(name))
        if found is None:
            raise ValueError(f"{argument} names no field. Choose among {self._choices()}.")
        return Part(Fields(found, argument), self.select([name]) or ())

    def unflatten(self, values: Sequence[Any]) -> Nest:
        """Returns a flat list of fields, nested like the spec."""
        return tf.nest.pack_sequence_as(self._structure, values)

    def _nest_at(self, path: Path) -> Nest | None:
        """Returns the part of the spec at `path`, if there is one."""
        nest = self._structure
        for key in path:
            children = _children(nest) or {}
            if key not in children:
                return None
            nest = children[key]
        return nest

    def _choices(self) -> str:
        return ", ".join(repr(path[0] if len(path) == 1 else path) for path in self.paths)


class Part(NamedTuple):
    """Some fields of a spec."""

    fields: Fields
    indices: tuple[int, ...]
    """Their places among all fields of that spec."""


def refuse_spaces(data_spec: Nest) -> None:
    """Raises if a spec is, or holds, a space of Gymnasium or Gym."""
    for leaf in tf.nest.flatten(data_spec):
        if any(kind.__module__.endswith("spaces.space") for kind in type(leaf).__mro__):
            raise TypeError(
                f"data_spec holds the space {leaf}, but needs tf.TensorSpecs for all fields of a "
                "frame. tfper.record(env, max_length) builds a buffer from an environment's spaces."
            )


def as_path(name: FieldName) -> Path:
    return tuple(name) if isinstance(name, tuple | list) else (name,)


def walk(spec: Nest, items: Nest, path: Path, root: str) -> Iterator[tuple[Path, Any]]:
    """Yields the path of each leaf of `spec`, with what `items` holds there."""
    if not tf.nest.is_nested(spec):
        yield path, items
        return
    wanted = _children(spec)
    given = _children(items)
    if given is None or wanted is None or wanted.keys() != given.keys():
        found = f"the fields {list(given)}" if given is not None else type(items).__name__
        raise ValueError(
            f"{name_of(root, path)} must be nested like data_spec, with the fields "
            f"{list(wanted or ())}, not {found}."
        )
    for key, child in wanted.items():
        yield from walk(child, given[key], (*path, key), root)


def _children(nest: Nest) -> dict[Any, Any] | None:
    if isinstance(nest, Mapping):
        return {key: nest[key] for key in sorted(nest)}
    if hasattr(nest, "_fields"):
        return dict(zip(nest._fields, nest, strict=True))
    if hasattr(nest, "__attrs_attrs__"):
        return {field.name: getattr(nest, field.name) for field in nest.__attrs_attrs__}
    return dict(enumerate(nest)) if isinstance(nest, list | tuple) else None


def name_of(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def _storable(name: str, spec: object) -> tf.TensorSpec:
    if not isinstance(spec, tf.TensorSpec):
        raise TypeError(f"{name} must be a tf.TensorSpec, not {type(spec).__name__}.")
    dtype = spec.dtype
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex):
        raise ValueError(f"{name} has dtype {dtype.name}, which XLA cannot store. Use numbers.")
    if not spec.shape.is_fully_defined():
        raise ValueError(f"{name} has the unknown shape {spec.shape}. Pad it to a fixed one.")
    return tf.TensorSpec(spec.shape, dtype)
