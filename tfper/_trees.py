"""`SumTree`, `MinTree` and `MaxTree`."""

import contextlib
import functools
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tfper._inputs import checks
from tfper._math import descent, levels
from tfper._state import checkpoint
from tfper._state.checkpoint import Metadata, Tensors
from tfper._state.nodes import Nodes
from tfper._state.placement import Placement
from tfper._types import TensorLike
from tfper._xla import Count, Rows, Variables, kernels, without_autograph


class _TreeState:
    """The nodes of a tree. A `Placement` runs these methods as XLA programs."""

    def __init__(
        self, variables: Variables, reduction: levels.Reduction, capacity: int, dtype: tf.DType
    ) -> None:
        self.variables = variables
        self.capacity = capacity
        self.dtype = dtype
        self.kind: object = reduction.name, capacity, dtype, variables.tuning
        self.float64_arguments = ["dtype"] if dtype == tf.float64 else []
        self.nodes = Nodes(variables, "nodes", reduction, capacity, dtype)

    def in_range(self, indices: tf.Tensor) -> tf.Tensor:
        return (indices >= 0) & (indices < self.capacity)

    def update(self, indices: tf.Tensor, values: tf.Tensor) -> None:
        valid = self.in_range(indices) & self.nodes.reduction.accepts(values)
        # Denormals become zero here, so that they count as zero on every device.
        tiny = np.finfo(self.dtype.as_numpy_dtype).tiny
        values = tf.where(tf.abs(values) < tiny, tf.zeros_like(values), values)
        rows = Rows(tf.where(valid, tf.cast(indices, tf.int32), 0), valid)
        kernels.merged(values.shape.num_elements(), lambda: self.nodes.write_largest(rows, values))

    def set_leaves(self, leaves: tf.Tensor) -> None:
        self.nodes.write(Rows.run(0, self.capacity), leaves)

    def get(self, indices: tf.Tensor) -> tf.Tensor:
        return self._masked(self.nodes.leaves(tf.cast(indices, tf.int32)), self.in_range(indices))

    def reduce(self, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        bounds = [tf.where(bound < 0, bound + self.capacity, bound) for bound in (start, stop)]
        start, stop = (tf.clip_by_value(bound, 0, self.capacity) for bound in bounds)
        indices, used = self.nodes.layout.covering_nodes(start, stop)
        return self.nodes.reduction.reduce(self._masked(self.nodes.array.read(indices), used))

    def find(self, prefix_sums: tf.Tensor) -> tf.Tensor:
        rows = prefix_sums.shape.num_elements()
        return kernels.merged(rows, lambda: self.nodes.find(prefix_sums))

    def sample(self, seed: tf.Tensor, count: Count) -> tf.Tensor:
        key = seed[0]
        counter = tf.pad(seed[1:], [[0, 1]])
        return kernels.merged(
            count.computed, lambda: self.nodes.draw(descent.draw_stratified, key, counter, count)
        )

    def _masked(self, values: tf.Tensor, used: tf.Tensor) -> tf.Tensor:
        return tf.where(used, values, tf.constant(self.nodes.reduction.identity, self.dtype))


class _Contents(checkpoint.Contents):
    """A checkpoint holds only the leaves, so that it does not depend on the fan-out."""

    version = 1

    def __init__(self, placement: Placement[_TreeState]) -> None:
        self._placement = placement
        self._tree = placement.owner
        self.metadata: Metadata = {
            "kind": self._tree.nodes.reduction.name,
            "capacity": self._tree.capacity,
            "dtype": self._tree.dtype.name,
        }

    def save(self) -> Tensors:
        nodes = self._placement.variables["nodes"]
        first = self._tree.nodes.layout.first_leaf
        return {"leaves": nodes[first : first + self._tree.capacity]}

    def dtypes(self, version: int) -> dict[str, tf.DType]:
        return {"leaves": self._tree.dtype}

    def restore(self, tensors: Tensors, version: int) -> tf.Tensor | None:
        leaves = tf.ensure_shape(tensors["leaves"], [self._tree.capacity])
        return self._placement.run(_TreeState.set_leaves, leaves=leaves)


@without_autograph
class _Tree(checkpoint.Checkpointed):
    _REDUCTION: ClassVar[levels.Reduction]

    def __init__(self, capacity: int, dtype: tf.DType = tf.float32) -> None:
        """Makes a tree of `capacity` leaves, from 1 to 2^30, in float32 or float64."""
        super().__init__()
        self._capacity = checks.positive_int("capacity", capacity)
        if self._capacity > levels.MAX_CAPACITY:
            raise ValueError(f"capacity must be at most 2^30, not {capacity}.")
        self._dtype = tf.as_dtype(dtype)
        checks.choice("dtype", self._dtype, (tf.float32, tf.float64))
        self._allocate(Placement)

    def _build(self, placement: type[Placement]) -> _Contents:
        self._placement = placement(
            lambda variables: _TreeState(variables, self._REDUCTION, self._capacity, self._dtype)
        )
        return _Contents(self._placement)

    @property
    def variables(self) -> tuple[tf.Variable, ...]:
        return tuple(self._placement.variables.values())

    def update(self, indices: TensorLike, values: TensorLike) -> tf.Tensor | None:
        """Sets leaves. Of duplicate indices the largest value wins.

        NaN is skipped, and in a `SumTree` so are negative and infinite values. An index out of
        range raises `InvalidArgumentError`, except under XLA, where it is skipped.
        """
        indices = checks.integers("indices", indices)
        values = checks.reals("values", values, self._dtype)
        values = checks.one_for_each("values", values, "indices", indices)
        with self._require_in_range(indices):
            indices = checks.vector(indices)  # The result is None, except for a session.
            return self._placement.run_padded(_TreeState.update, indices=indices, values=values)

    def get(self, indices: TensorLike) -> tf.Tensor:
        """Returns leaves. Under XLA, an index out of range reads as an unwritten leaf."""
        indices = checks.integers("indices", indices)
        with self._require_in_range(indices):
            values = self._placement.run_padded(_TreeState.get, indices=checks.vector(indices))
        return checks.shaped_like(values, indices)

    def reduce(self, start: TensorLike = 0, stop: TensorLike | None = None) -> tf.Tensor:
        """Returns the sum, minimum or maximum of the leaves `[start:stop]`, as Python slices."""
        stop = self._capacity if stop is None else stop
        bounds = checks.integers("start", start), checks.integers("stop", stop)
        start, stop = (tf.ensure_shape(bound, []) for bound in bounds)
        return self._placement.run(_TreeState.reduce, start=start, stop=stop)

    def _require_in_range(self, indices: tf.Tensor) -> contextlib.AbstractContextManager[None]:
        message = f"indices must be from 0 to {self._capacity - 1}, below the capacity."
        return checks.require(tf.reduce_all(self._placement.owner.in_range(indices)), message)


class MinTree(_Tree):
    """Minima over ranges of leaves. Unwritten leaves and empty ranges give +inf."""

    _REDUCTION = levels.MIN


class MaxTree(_Tree):
    """Maxima over ranges of leaves. Unwritten leaves and empty ranges give -inf."""

    _REDUCTION = levels.MAX


@without_autograph
class SumTree(_Tree):
    """Sums over ranges of leaves, and draws in proportion to them. Unwritten leaves are 0."""

    _REDUCTION = levels.SUM

    def find(self, prefix_sums: TensorLike) -> tf.Tensor:
        """Returns, as int32, the leaf `i` with `sum before i <= prefix_sum < sum up to i`.

        While any leaf is positive, the result is a positive leaf, whatever the input.
        """
        prefix_sums = checks.reals("prefix_sums", prefix_sums, self._dtype)
        leaves = self._placement.run_padded(_TreeState.find, prefix_sums=checks.vector(prefix_sums))
        return checks.shaped_like(leaves, prefix_sums)

    def sample(self, count: TensorLike, seed: TensorLike) -> tf.Tensor:
        """Returns `count` int32 indices, one from each equal part of the total.

        `seed` is a pair of integers, as for TensorFlow's stateless random ops.
        """
        count = checks.count("count", count)
        seed = checks.seed_pair(seed)
        run = functools.partial(self._placement.run, _TreeState.sample, seed=seed)
        with checks.result_fits("count", count, tf.int32.size):
            return self._placement.sizes.call_with_count(lambda rows: run(count=rows), count)
