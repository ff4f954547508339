"""Asks Linux for huge pages, as NumPy does and TensorFlow does not.

A draw reads at random from all of a buffer, so with small pages most reads also miss the TLB.
"""

import ctypes
import sys

import tensorflow as tf

from tfper._xla import internals

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25


def request(variable: tf.Variable) -> None:
    """Moves a variable on the host to huge pages, if the system has some. XLA leaves it there."""
    is_large = variable.shape.num_elements() * variable.dtype.size >= 2 * _HUGE_PAGE
    on_host = tf.DeviceSpec.from_string(variable.device).device_type == "CPU"
    if not (is_large and on_host and sys.platform == "linux" and tf.executing_eagerly()):
        return
    values = internals.numpy_view(variable.read_value())
    start = values.ctypes.data + -values.ctypes.data % _HUGE_PAGE
    length = (values.ctypes.data + values.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    for advice in _MADV_HUGEPAGE, _MADV_COLLAPSE:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
