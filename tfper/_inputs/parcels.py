"""Brings the small NumPy fields of many frames into a program as one tensor.

Making a tensor costs more than copying a small field, and copies a large array twice. So NumPy
packs the fields into rows of words, in memory that TensorFlow can use where it lies.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._math import bits

_SMALL_BYTES, _ALIGNMENT, _MANY = 512, 64, 4096


class Parcels:
    """Packs checked leaves as `{"words": tensor or None, "rest": [tensor or None per field]}`.

    The words are laid out as in a table of small fields, so XLA can store them as they come.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self._specs = specs
        self._dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
        self._small = [i for i, spec in enumerate(specs) if 0 < bits.num_bytes(spec) < _SMALL_BYTES]
        self._edges = [
            0,
            *itertools.accumulate(bits.width(specs[i], tf.uint32) for i in self._small),
        ]
        self._names = [str(i) for i in self._small]
        self._row = np.dtype(
            {
                "names": self._names,
                "formats": [
                    (self._dtypes[i], tuple(specs[i].shape.as_list())) for i in self._small
                ],
                "offsets": [4 * edge for edge in self._edges[:-1]],
                "itemsize": 4 * self._edges[-1],
            }
        )

    def pack(self, leaves: list[Any], axes: int) -> dict[str, Any]:
        """`axes` is the number of those that come before a field's own."""
        rest, words = list(leaves), None
        arrays = [leaves[i] for i in self._small if isinstance(leaves[i], np.ndarray)]
        if arrays and len(arrays) == len(self._small) and arrays[0].size and tf.executing_eagerly():
            outer = arrays[0].shape[:axes]
            size = math.prod(outer) * self._row.itemsize
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            start = -memory.__array_interface__["data"][0] % _ALIGNMENT
            rows = np.ndarray(outer, self._row, memory, start)
            for i, name, array in zip(self._small, self._names, arrays, strict=True):
                _assign(rows[name], array, axes)
                rest[i] = None
            packed = np.ndarray((*outer, self._edges[-1]), np.uint32, memory, start)
            words = tf.experimental.dlpack.from_dlpack(packed.__dlpack__())
        return {"words": words, "rest": self.to_tensors(rest)}

    def to_tensors(self, leaves: list[Any]) -> list[Any]:
        return [
            tf.constant(leaf.astype(dtype, copy=False)) if isinstance(leaf, np.ndarray) else leaf
            for leaf, dtype in zip(leaves, self._dtypes, strict=True)
        ]

    def unpack(self, parcel: dict[str, Any]) -> list[tf.Tensor]:
        """Returns the fields, inside a program. The tensors must have one outer axis."""
        values = list(parcel["rest"])
        if parcel["words"] is not None:
            for i, (start, stop) in zip(self._small, itertools.pairwise(self._edges), strict=True):
                values[i] = bits.decode(parcel["words"][:, start:stop], self._specs[i])
        return values


def _assign(target: np.ndarray, array: np.ndarray, axes: int) -> None:
    """Many short vectors are copied twice as fast as opaque elements."""
    is_vector = array.size > _MANY and array.ndim == axes + 1
    if is_vector and array.dtype == target.dtype and array.strides[-1] == array.itemsize:
        whole = f"V{array.shape[-1] * array.itemsize}"
        target, array = target.view(whole), array.view(whole)
    target[...] = array


def of_tensors(values: list[tf.Tensor]) -> dict[str, Any]:
    return {"words": None, "rest": values}
