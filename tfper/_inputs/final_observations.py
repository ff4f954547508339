"""Checks the argument `final_observations` of an add."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._inputs.fields import Fields
from tfper._inputs.leaves import Leaf
from tfper._inputs.options import Options
from tfper._types import Nest


class FinalObservations:
    """Knows whether a buffer takes final observations, and the `fields` of one."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._parts: dict[str, Fields] = {}
        for name in options.final_names:
            self._parts[name] = options.fields.part(name, f"final_observations[{name!r}]").fields
        if options.final_observations is True:
            self.fields = options.fields.part("observation", "final_observations").fields
        elif self._parts:
            specs = {name: part.spec() for name, part in self._parts.items()}
            self.fields = Fields(specs, "final_observations")

    def with_batch_axis(self, final: Nest) -> Nest:
        """Returns one final observation as a batch of one. `check` refuses it, if none is taken."""
        return self.fields.with_batch_axis(final) if self._parts else final

    def check(self, finals: Nest, leaves: list[Leaf], outer: list[Any]) -> list[Leaf] | None:
        """Returns the flat final observations, or None if no boundary frame is to be inserted."""
        if not self._options.final_observations:
            if finals is None:
                return None
            raise ValueError(
                'final_observations needs a buffer that was built with autoreset="same_step" and '
                "final_observations=True."
            )
        ends = self._options.ends(leaves, outer) if tf.executing_eagerly() else None
        may_end = ends is None or ends.any()
        if finals is None:
            if not may_end:
                return None
            raise ValueError(
                "final_observations is missing. Pass each ended episode's last observation. It can "
                "be left out only in eager mode, and where no step ends."
            )
        flat = self._flatten(finals, outer, ends)
        return flat if may_end else None

    def _flatten(self, finals: Nest, outer: list[Any], ends: np.ndarray | None) -> list[Leaf]:
        """Where the option lists several fields, each may come in a form of its own."""
        has_names = self._options.final_observations is not True and isinstance(finals, Mapping)
        if not (has_names and finals.keys() == self._parts.keys()):
            return flatten(self.fields, finals, outer, ends)
        leaves = []
        for name, part in self._parts.items():
            leaves += flatten(part, finals[name], outer, ends)
        return leaves


def flatten(fields: Fields, finals: Nest, outer: list[Any], ends: np.ndarray | None) -> list[Leaf]:
    """Returns the flat fields of the final observations, each with the leading axes `outer`.

    `finals` is a nest like an observation, or a list or object array of observations and Nones.
    Rows where `ends` is false become zeros. It is None where the ends are not known yet.
    """
    if finals is None:  # As from `info.get`.
        finals = np.full(outer, None)
    structure = fields.unflatten(fields.specs)
    is_rows = isinstance(finals, list) and not isinstance(structure, list)
    if is_rows and (tf.nest.is_nested(structure) or any(row is None for row in finals)):
        finals = np.fromiter(finals, object)
    if isinstance(finals, np.ndarray) and finals.dtype == object:
        return _from_objects(fields, finals, outer, ends)
    leaves = fields.leaves(finals)
    if ends is not None:
        leaves = [_only_at(ends, leaf) for leaf in leaves]
    return fields.check_leaves(leaves, outer)


def _only_at(ends: np.ndarray, leaf: Any) -> Any:
    """Zeroes the other rows of an array, so that no check looks at what they hold."""
    if not isinstance(leaf, np.ndarray) or leaf.shape[: ends.ndim] != ends.shape:
        return leaf
    kept = np.zeros(leaf.shape, leaf.dtype)
    kept[ends] = leaf[ends]
    return kept


def _from_objects(
    fields: Fields, finals: np.ndarray, outer: list[Any], ends: np.ndarray | None
) -> list[Leaf]:
    if not tf.TensorShape(outer).is_compatible_with(finals.shape):
        raise ValueError(
            f"final_observations has shape {finals.shape}, but needs an observation or None for "
            f"each step: shape {tuple(outer)}."
        )
    leaves = fields.zeros(*finals.shape)
    is_read = np.ones(finals.shape, bool) if ends is None else ends
    for row in map(tuple, np.argwhere(is_read)):
        if finals[row] is not None:
            for leaf, value in zip(leaves, fields.check(finals[row], []), strict=True):
                leaf[row] = value
        elif ends is not None:
            raise ValueError(
                f"final_observations is None at {list(map(int, row))}, where a step ends its "
                "episode. Pass that episode's last observation."
            )
    return list(leaves)
