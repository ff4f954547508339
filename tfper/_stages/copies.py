"""Remembers the copy of each tensor while a graph is copied."""

from collections.abc import Hashable, Iterable

import tensorflow as tf

from tfper._xla import internals


class Copies:
    """Those of one graph's tensors, beginning with its inputs."""

    def __init__(self, inputs: Iterable[tf.Tensor], their_copies: Iterable[tf.Tensor]) -> None:
        self._by_original: dict[Hashable, tf.Tensor] = {}
        self.replace(inputs, their_copies)

    def of(self, originals: Iterable[tf.Tensor]) -> list[tf.Tensor]:
        return [self._by_original[x.ref()] for x in originals]

    def replace(self, originals: Iterable[tf.Tensor], copies: Iterable[tf.Tensor]) -> None:
        for original, copy in zip(originals, copies, strict=True):
            self._by_original[original.ref()] = copy

    def record(self, op: tf.Operation, results: Iterable[tf.Tensor]) -> None:
        """Takes the results of the op's copy. They may be left out, if none of them is used."""
        for original, copy in zip(op.outputs, results, strict=False):
            internals.copy_static_type(original, copy)
            self._by_original[original.ref()] = copy
