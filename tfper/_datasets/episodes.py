"""An episode as every reader yields it, and what the readers share in making one."""

import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfper._sources.frames import STANDARD_FIELDS
from tfper._types import Nest, TensorLike


class Episode(NamedTuple):
    """An episode of T steps, as nests of arrays. Play may go on after a terminal."""

    observation: Nest
    """T + 1 observations, or T if the last one is not known."""
    action: Nest
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    extras: dict[str, Nest]
    """More fields by name, each with a row for every step or for every observation."""
    has_last_observation: bool = True

    @property
    def num_frames(self) -> int:
        return len(self.reward) + self.has_last_observation

    def fields(self) -> dict[str, Any]:
        return dict(zip(STANDARD_FIELDS, self, strict=False)) | self.extras


class Totals(NamedTuple):
    """The size of a data set."""

    episodes: int
    frames: int


def map_arrays(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Like `tf.nest.map_structure`, where a list is an array and an HDF5 group is a dict."""
    if isinstance(nest, Mapping):
        return {key: map_arrays(function, nest[key], *[x[key] for x in others]) for key in nest}
    if isinstance(nest, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(nest, *others, strict=True))
    return function(nest, *others)


def without_text(nest: Nest, name: str, left_out: set[str]) -> Nest:
    """Returns nested dicts without their strings, whose names it adds to `left_out`."""
    if not isinstance(nest, Mapping):
        return nest
    left_out |= {f"{name}/{key}" for key in nest if _is_text(nest[key])}
    return {k: without_text(x, f"{name}/{k}", left_out) for k, x in nest.items() if not _is_text(x)}


def check_extras(extras: Iterable[str], choices: Collection[str]) -> list[str]:
    """Returns the argument `extras` as a list."""
    if isinstance(extras, str):
        raise TypeError(f"extras must be a list of names, such as [{extras!r}].")
    extras = list(extras)
    for name in extras:
        if name not in choices or name in STANDARD_FIELDS:
            others = sorted({*choices} - {*STANDARD_FIELDS})
            raise ValueError(f"extras has {name!r}, but source has only these to offer: {others}.")
    return extras


def warn_of(left_out: Collection[str]) -> None:
    if left_out:
        warnings.warn(
            f"These fields are left out: {', '.join(sorted(left_out))}. Text cannot be stored, and "
            "the argument extras keeps the others.",
            stacklevel=3,
        )


def slices(is_last: np.ndarray) -> list[slice]:
    """Returns the rows of each episode, given which rows are the last of theirs."""
    stops = (np.flatnonzero(is_last) + 1).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *stops])]


def column(values: TensorLike) -> np.ndarray:
    """Returns `[n]` or `[n, 1]` values as a vector."""
    values = np.atleast_1d(values)
    return values[:, 0] if values.shape[1:] == (1,) else values


def flags(values: TensorLike) -> np.ndarray:
    return column(values) != 0


def terminals_of(
    name: str, discounts: np.ndarray, extras: list[str], where: str = ""
) -> np.ndarray:
    """Whether each discount is 0. It must otherwise be 1, unless `extras` keeps it as a field."""
    discounts = column(discounts)
    other = discounts[(discounts != 0) & (discounts != 1)]
    if len(other) and name not in extras:
        raise ValueError(
            f"{where}{name} has the value {other[0]:g}, but only 0 and 1 can be stored, as "
            f"terminated. Pass extras=[{name!r}] to keep it as a field, and apply it yourself."
        )
    return discounts == 0


def _is_text(values: Any) -> bool:
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, tf.DType):
        return dtype == tf.string
    if isinstance(values, Mapping) or (dtype is not None and dtype.kind not in "OSUT"):
        return False
    first = tf.nest.flatten(np.asarray(values[:1], object).tolist())
    return all(isinstance(x, str | bytes) for x in first)
