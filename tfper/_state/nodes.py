"""The nodes of a tree in one array, whose parents always follow its leaves."""

import dataclasses

import tensorflow as tf

from tfper._math import descent, strata, uniforms
from tfper._math.levels import Layout, Reduction
from tfper._xla import Array, Count, Lifetime, Rows, Variables


class Nodes:
    """A sum, min or max tree. Checkpoints leave it out, so they do not depend on its layout."""

    def __init__(
        self,
        variables: Variables,
        name: str,
        kind: Reduction,
        size: int,
        dtype: tf.DType = tf.float32,
    ) -> None:
        self.reduction = kind
        self._prefers_runs = variables.tuning.on_cpu
        self.layout = Layout(kind, size, variables.tuning.fanout_bits)
        self.array = Array(
            variables, name, dtype, [self.layout.size], kind.identity, Lifetime.DERIVED
        )

    def root(self) -> tf.Tensor:
        return self.array.read(tf.constant([0]))[0]

    def leaves(self, indices: tf.Tensor) -> tf.Tensor:
        return self.array.read(self.layout.first_leaf + indices)

    def leaves_and_root(self, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        values = self.array.read(tf.pad(self.layout.first_leaf + indices, [[0, 1]]))
        return values[:-1], values[-1]

    def find(self, prefix_sums: tf.Tensor) -> tf.Tensor:
        return self.array.inspect(lambda nodes: descent.find(self.layout, nodes, prefix_sums))

    def draw(
        self, method: descent.Method, seed: tf.Tensor, counter: tf.Tensor, count: Count
    ) -> tf.Tensor:
        """Returns `count` leaves, by a `method` of `descent`."""
        rows = count.rows()
        wanted = count.wanted
        points = uniforms.by_level(seed, counter, self.layout.depth, rows, wanted, self.array.dtype)
        dealt = strata.of_rows(rows, wanted, uniforms.below(seed, counter, wanted))
        return self.array.inspect(lambda nodes: method(self.layout, nodes, points, dealt, wanted))

    def write(self, leaves: Rows, values: tf.Tensor) -> None:
        """Sets leaves, the unused ones too. Duplicates must bring equal values."""
        if leaves.start is not None and self._prefers_runs:
            self.array.modify(lambda x, at: self.layout.write_leaf_run(x, at, values), leaves.start)
        else:
            self.array.write(self._node_rows(dataclasses.replace(leaves, used=None)), values)
            self.array.modify(self.layout.update_ancestors, leaves.indices)

    def write_two(self, first: Rows, values: tf.Tensor, second: Rows, later: tf.Tensor) -> None:
        """Sets the used leaves of `first`, and then does as `write` with `second`.

        Where leaves are scattered, one pass up the tree serves both.
        """
        if first.start is not None and self._prefers_runs:
            self.write(first, values)
            self.write(second, later)
        else:
            all_of_second = dataclasses.replace(second, used=None)
            self.array.write_two(
                self._node_rows(first), values, self._node_rows(all_of_second), later
            )
            changed = tf.concat([first.indices, second.indices], 0)
            self.array.modify(self.layout.update_ancestors, changed)

    def write_largest(self, leaves: Rows, values: tf.Tensor) -> None:
        """Sets the used leaves. Of duplicates the largest value wins."""
        self.array.write_largest(self._node_rows(leaves), values, -float("inf"))
        self.array.modify(self.layout.update_ancestors, leaves.indices)

    def _node_rows(self, leaves: Rows) -> Rows:
        """Returns where leaves lie in the array of all nodes."""
        first = self.layout.first_leaf
        start = None if leaves.start is None else first + leaves.start
        return Rows(first + leaves.indices, leaves.used, start)
