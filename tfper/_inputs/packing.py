"""Brings the small NumPy fields of many frames into a program as one tensor.

Making a tensor costs more than copying a small field, and copies a large array twice. So NumPy
packs the fields into rows of words, in memory that TensorFlow can use where it lies.
"""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfper._math import bits
from tfper._xla import internals

_ALIGNMENT = 64
_MANY = 4096


class PackedInputs(NamedTuple):
    """The fields of some frames, as a program takes them."""

    words: tf.Tensor | None
    """All small fields, or None if they are not packed. They are encoded as in a table, so XLA can
    mostly store them as they come."""
    rest: list[tf.Tensor]
    """The other fields."""

    def outer_shape(self, axes: int) -> list[int]:
        """Returns the sizes of the leading axes, which all the tensors share."""
        first = self.rest[0] if self.words is None else self.words
        return first.shape.as_list()[:axes]


class Memory(NamedTuple):
    """Room for the small fields of some frames."""

    fields: list[np.ndarray]
    words: tf.Tensor | np.ndarray
    """The memory of which `fields` are views."""


class Packer:
    """Turns checked leaves into the packed inputs of a program, and those back into fields."""

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self.specs = specs
        self._dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
        self._small = [i for i, x in enumerate(specs) if 0 < bits.num_bytes(x) < bits.LARGE_BYTES]
        widths = [bits.width(specs[i], tf.uint32) for i in self._small]
        self._edges = [*itertools.accumulate(widths, initial=0)]
        self._large = [i for i in range(len(specs)) if i not in self._small]
        self._names = [str(i) for i in self._small]
        formats = [(self._dtypes[i], tuple(specs[i].shape.as_list())) for i in self._small]
        *offsets, size = [4 * edge for edge in self._edges]
        layout = {"names": self._names, "formats": formats, "offsets": offsets, "itemsize": size}
        self._row = np.dtype(layout)  # type: ignore[call-overload]

    def pack(self, leaves: list[Any], axes: int, memory: Memory | None = None) -> PackedInputs:
        """Packs leaves that have `axes` leading axes, for environments and maybe steps.

        `memory` is what `allocate` returned, for a caller that no longer needs its last inputs.
        """
        arrays = [leaves[i] for i in self._small if isinstance(leaves[i], np.ndarray)]
        is_numpy = arrays and len(arrays) == len(self._small)
        if not (is_numpy and arrays[0].size and tf.executing_eagerly()):
            return unpacked(self.to_tensors(leaves))
        memory = memory or self.allocate(arrays[0].shape[:axes])
        for target, array in zip(memory.fields, arrays, strict=True):
            has_vectors = array.size > _MANY and array.ndim == axes + 1
            if has_vectors and array.dtype == target.dtype and array.strides[-1] == array.itemsize:
                raw = f"V{array.shape[-1] * array.itemsize}"  # As raw bytes they go twice as fast.
                target.view(raw)[...] = array.view(raw)
            else:
                target[...] = array
        words = tf.constant(memory.words) if isinstance(memory.words, np.ndarray) else memory.words
        return PackedInputs(words, [self._to_tensor(i, leaves[i]) for i in self._large])

    def allocate(self, outer: tuple[int, ...]) -> Memory:
        memory = np.empty(math.prod(outer) * self._row.itemsize + _ALIGNMENT, np.uint8)
        # `memory.ctypes.data` is slower.
        start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _ALIGNMENT
        rows = np.ndarray(outer, self._row, memory, start)
        words = np.ndarray((*outer, self._edges[-1]), np.uint32, memory, start)
        fields = [rows[name] for name in self._names]
        # In asynchronous mode another thread would free the memory. It would need Python's lock,
        # which a caller that waits for a result may hold.
        if not tf.config.experimental.get_synchronous_execution():
            return Memory(fields, words)
        return Memory(fields, internals.from_dlpack(words.__dlpack__()))

    def to_tensors(self, leaves: list[Any]) -> list[tf.Tensor]:
        return [self._to_tensor(i, leaf) for i, leaf in enumerate(leaves)]

    def unpack(self, inputs: PackedInputs) -> list[tf.Tensor]:
        """Returns the fields, inside a program. The tensors must have one outer axis."""
        if inputs.words is None:
            return inputs.rest
        offsets = zip(self._small, self._edges, strict=False)
        small = [bits.decode(inputs.words, offset, self.specs[i]) for i, offset in offsets]
        values = dict(zip(self._small + self._large, small + inputs.rest, strict=True))
        return [values[i] for i in sorted(values)]

    def _to_tensor(self, i: int, leaf: tf.Tensor | np.ndarray) -> tf.Tensor:
        if isinstance(leaf, np.ndarray):
            return tf.constant(leaf.astype(self._dtypes[i], copy=False))
        return leaf


def unpacked(values: list[tf.Tensor]) -> PackedInputs:
    """Returns the inputs of a program for fields that are tensors already."""
    return PackedInputs(words=None, rest=values)
