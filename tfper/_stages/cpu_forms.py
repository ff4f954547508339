"""Other forms of products, convolutions and their gradients, which XLA runs faster on a CPU.

Each has the value of the op that it replaces, up to the order of its sums.
"""

import math

import numpy as np
import tensorflow as tf

from tfper._stages import sliding_windows
from tfper._stages.sliding_windows import SlidingWindows
from tfper._xla import internals, ops

_WIDE = 64
"""A product whose sides have this length runs near the processor's peak."""
_UNCACHED_WEIGHTS = 2**19


def faster_form(
    op: tf.Operation, inputs: list[tf.Tensor], is_stock: bool, in_loop: bool
) -> tf.Tensor | None:
    """Returns the result of `op` on `inputs`, or None if the op is best left as it is.

    `in_loop` says that it may lie in a loop or branch. There, XLA's own gradients of a convolution
    take dozens of times as long.
    """
    if op.type == "MatMul":
        return _product(op, *inputs) if is_stock and internals.HAS_FAST_CPU_LIBRARY else None
    windows = sliding_windows.of_op(op)
    if windows is None:
        return None
    if op.type == "MaxPoolGrad":
        return _max_pool_gradient(windows, *inputs)
    if op.type == "Conv2D":
        return _convolution(windows, *inputs) if _has_wide_blocks(windows) else None

    gradients = inputs[2]
    if op.type == "Conv2DBackpropFilter":
        is_faster = in_loop or _has_wide_blocks(windows)
        return _kernel_gradient(windows, inputs[0], gradients) if is_faster else None
    shrinks = windows.rows.windows < windows.rows.pixels
    has_slow_stride = windows.rows.stride > 1 and not internals.HAS_FAST_CPU_LIBRARY
    is_faster = in_loop or has_slow_stride or (shrinks and gradients.shape[3] >= _WIDE)
    return _image_gradient(windows, inputs[1], gradients) if is_faster else None


def _product(op: tf.Operation, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor | None:
    """XLA's fast library takes no transposed left side, and copies the right one at each call."""
    if not (left.shape.is_fully_defined() and right.shape.is_fully_defined()):
        return None
    rows, columns = op.outputs[0].shape
    transposes_right = op.get_attr("transpose_b")
    if op.get_attr("transpose_a"):  # The gradient of a layer's kernel.
        if columns == 1:
            return None
        return tf.matmul(_transposed(left), right, transpose_b=transposes_right)
    if transposes_right and rows <= _WIDE and right.shape.num_elements() >= _UNCACHED_WEIGHTS:
        return tf.transpose(_in_memory(right @ _transposed(left)))
    return None


def _has_wide_blocks(windows: SlidingWindows) -> bool:
    """Whether a strided convolution is faster on blocks, as are the first two of Nature's DQN."""
    rows = windows.rows
    columns = windows.columns
    fills_blocks = rows.size % rows.stride == 0 and columns.size % columns.stride == 0
    is_wide = min(windows.block_size, rows.windows * columns.windows) >= _WIDE
    is_strided_batch = rows.stride > 1 and windows.batch > 1
    return internals.HAS_FAST_CPU_LIBRARY and is_strided_batch and fills_blocks and is_wide


def _convolution(windows: SlidingWindows, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolves the blocks, with a stride of 1. The kernel's gradient reads the same array."""
    shape = windows.rows.shifts, windows.columns.shifts, windows.block_size, -1
    kernel = ops.materialize(tf.reshape(windows.kernel_to_blocks(kernel), shape))
    return tf.nn.conv2d(_blocks_as_channels(windows, images), kernel, 1, "VALID")


def _image_gradient(windows: SlidingWindows, kernel: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """One product gives each window's share. XLA would convolve gradients padded with zeros."""
    filters = gradients.shape[3]
    matrix = _transposed(tf.reshape(windows.kernel_to_blocks(kernel), [-1, filters]))
    shares = tf.reshape(gradients, [-1, filters]) @ matrix
    block = windows.rows.stride, windows.columns.stride, windows.channels
    shares = tf.reshape(shares, [*gradients.shape[:3], len(windows.shifts), *block])
    parts = [windows.spread(shares[:, :, :, i], shift) for i, shift in enumerate(windows.shifts)]
    return windows.from_blocks(tf.add_n(parts))


def _kernel_gradient(windows: SlidingWindows, images: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    """Takes a product for each image and shift. XLA would transpose the whole batch first."""
    by_filter = _transposed(tf.reshape(gradients, [windows.batch, -1, gradients.shape[3]]))
    blocks = _blocks_as_channels(windows, images)
    parts = []
    for shift in windows.shifts:
        pixels = windows.blocks_at(blocks, shift)
        pixels = ops.materialize(tf.reshape(pixels, [windows.batch, -1, windows.block_size]))
        # The next shift waits for this one, and so can use the same memory.
        blocks, of_images = ops.materialize_together([blocks, by_filter @ pixels])
        parts.append(tf.transpose(tf.reduce_sum(of_images, 0)))
    return windows.kernel_from_blocks(tf.stack(parts))


def _max_pool_gradient(
    windows: SlidingWindows, images: tf.Tensor, maxima: tf.Tensor, gradients: tf.Tensor
) -> tf.Tensor:
    """The first largest pixel of a window gets its gradient. XLA would scatter them one by one."""
    rows = windows.rows
    columns = windows.columns
    width = columns.shifts * columns.stride
    blocks = windows.to_blocks(images, fill=-math.inf)
    winners = tf.zeros(maxima.shape)  # Each is `row * width + column` within its window.
    for row, column in reversed(list(np.ndindex(rows.size, columns.size))):
        down, row_in_block = divmod(row, rows.stride)
        right, column_in_block = divmod(column, columns.stride)
        pixels = windows.blocks_at(blocks, (down, right))[:, :, :, row_in_block, column_in_block]
        winners = tf.where(tf.equal(pixels, maxima), float(row * width + column), winners)

    winners = ops.materialize(winners)[:, :, :, None, None]
    gradients = ops.materialize(gradients)[:, :, :, None, None]
    in_block = np.add.outer(np.arange(rows.stride) * width, np.arange(columns.stride))[..., None]
    parts = []
    for down, right in windows.shifts:
        places = np.float32(in_block + down * rows.stride * width + right * columns.stride)
        share = tf.where(tf.equal(winners, places), gradients, tf.zeros([], gradients.dtype))
        parts.append(windows.spread(share, (down, right)))
    return ops.materialize(windows.from_blocks(tf.add_n(parts)))


def _blocks_as_channels(windows: SlidingWindows, images: tf.Tensor) -> tf.Tensor:
    blocks = windows.to_blocks(images)
    return tf.reshape(_in_memory(blocks), [*blocks.shape[:3], windows.block_size])


def _transposed(matrices: tf.Tensor) -> tf.Tensor:
    return ops.materialize(tf.linalg.matrix_transpose(matrices))


def _in_memory(values: tf.Tensor) -> tf.Tensor:
    """Like `ops.materialize`, but XLA may not choose another order of the axes."""
    return tf.reshape(ops.materialize(tf.reshape(values, [-1])), values.shape)
