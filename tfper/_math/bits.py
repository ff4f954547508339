"""Fields as rows of unsigned integers, and back.

No device alters an unsigned integer that it moves, so NaN payloads and denormals survive.
Nothing is wider than 32 bits, since a TPU splits a 64-bit array, whole, on every call. Nothing is
int32, which TensorFlow pins to the host.
"""

import tensorflow as tf

LARGE_BYTES = 512
"""Smaller fields share rows of 32-bit words, in a table and on their way there.

It decides the shapes of the saved tables, so it is part of the checkpoint format.
"""

_UNSIGNED = {1: tf.uint8, 2: tf.uint16, 4: tf.uint32}


def unit(spec: tf.TensorSpec) -> tf.DType:
    """The unsigned type that holds a field's elements."""
    return _UNSIGNED[min(spec.dtype.size, 4)]


def num_bytes(spec: tf.TensorSpec) -> int:
    return spec.shape.num_elements() * spec.dtype.size


def width(spec: tf.TensorSpec, dtype: tf.DType) -> int:
    """How many elements of `dtype` one frame's value takes."""
    return -(-num_bytes(spec) // dtype.size)


def encode(values: tf.Tensor, spec: tf.TensorSpec, dtype: tf.DType) -> tf.Tensor:
    """Turns `[n, *spec.shape]` into `[n, width]` of `dtype`, which is `unit(spec)` or wider."""
    count = values.shape[0]
    own = unit(spec)
    if spec.dtype.is_complex:
        values = tf.stack([tf.math.real(values), tf.math.imag(values)], -1)
    units = tf.cast(values, own) if spec.dtype.is_bool else tf.bitcast(values, own)
    units = tf.reshape(units, [count, width(spec, own)])
    if dtype == own or width(spec, own) == 1:  # XLA fuses a cast, but no bitcast between sizes.
        return tf.cast(units, dtype)
    group = dtype.size // own.size
    units = tf.pad(units, [[0, 0], [0, -width(spec, own) % group]])
    return tf.bitcast(tf.reshape(units, [count, width(spec, dtype), group]), dtype)


def decode(rows: tf.Tensor, offset: int, spec: tf.TensorSpec) -> tf.Tensor:
    """Undoes `encode`, for a field that lies in `rows` from the column `offset` on."""
    rows = rows[:, offset : offset + width(spec, rows.dtype)]
    count = rows.shape.as_list()[0]
    own = unit(spec)
    count = tf.shape(rows)[0] if count is None else count
    units = rows
    if width(spec, own) == 1:
        units = tf.cast(rows, own)
    elif rows.dtype != own:
        held = int(rows.shape[1]) * rows.dtype.size // own.size
        units = tf.reshape(tf.bitcast(rows, own), [count, held])[:, : width(spec, own)]
    if spec.dtype == tf.int64:
        low, high = (tf.cast(units[:, half::2], tf.int64) for half in range(2))
        values = tf.bitwise.left_shift(high, tf.constant(32, tf.int64)) | low
        return tf.reshape(values, [count, *spec.shape])
    real = spec.dtype.real_dtype
    shape = [count, *spec.shape]
    if spec.dtype.is_complex:
        shape.append(2)  # The real and the imaginary part.
    if real.size == 8:
        shape.append(2)  # The low and the high word.
    units = tf.reshape(units, shape)
    values = tf.not_equal(units, 0) if spec.dtype.is_bool else tf.bitcast(units, real)
    return tf.complex(values[..., 0], values[..., 1]) if spec.dtype.is_complex else values
