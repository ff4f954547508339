"""The windows of a convolution or a pooling, as shifts of blocks.

An image is cut into blocks of one stride, and each window covers a few whole blocks. With a window
of 4 and a stride of 2, along one axis:

    pixels     0 1 2 3 4 5 6 7
    blocks     [0] [1] [2] [3]
    shift 0    w0  w1  w2          the first block of the windows w0, w1 and w2
    shift 1        w0  w1  w2      their second block

So a sum over the windows that hold a pixel is a sum over the shifts, with no scatter.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class _Axis:
    pixels: int
    size: int
    stride: int
    windows: int
    padding: int
    """The pixels that are added before the first."""

    @property
    def shifts(self) -> int:
        return -(-self.size // self.stride)

    @property
    def blocks(self) -> int:
        return self.windows + self.shifts - 1

    @property
    def covered(self) -> int:
        """The pixels of all blocks, with the padding."""
        return self.blocks * self.stride


class SlidingWindows:
    """Works on `[batch, height, width, channels]` images whose shapes are known."""

    def __init__(
        self, op: tf.Operation, image: Sequence[int], size: Sequence[int], result: Sequence[int]
    ) -> None:
        """`image` and `result` are the shapes before and after the forward op."""
        self.batch = image[0]
        self.channels = image[3]
        axes = []
        for axis in 1, 2:
            stride = op.get_attr("strides")[axis]
            excess = (result[axis] - 1) * stride + size[axis - 1] - image[axis]
            padding = max(excess, 0) // 2  # It is 0 under "VALID".
            axes.append(_Axis(image[axis], size[axis - 1], stride, result[axis], padding))
        self.rows, self.columns = axes
        self.shifts = list(itertools.product(range(self.rows.shifts), range(self.columns.shifts)))
        self.block_size = self.rows.stride * self.columns.stride * self.channels

    def to_blocks(self, images: tf.Tensor, fill: float = 0.0) -> tf.Tensor:
        """Returns `[batch, block row, block column, row in block, column in block, channel]`."""
        rows = self.rows
        columns = self.columns
        paddings = [[x.padding, max(x.covered - x.pixels - x.padding, 0)] for x in (rows, columns)]
        padded = tf.pad(images, [[0, 0], *paddings, [0, 0]], constant_values=fill)
        shape = self.batch, rows.blocks, rows.stride, columns.blocks, columns.stride, self.channels
        split = tf.reshape(padded[:, : rows.covered, : columns.covered], shape)
        return tf.transpose(split, [0, 1, 3, 2, 4, 5])

    def from_blocks(self, blocks: tf.Tensor) -> tf.Tensor:
        """Undoes `to_blocks`. Pixels that lie in no block are 0."""
        rows = self.rows
        columns = self.columns
        shape = self.batch, rows.covered, columns.covered, self.channels
        padded = tf.reshape(tf.transpose(blocks, [0, 1, 3, 2, 4, 5]), shape)
        images = padded[:, rows.padding :, columns.padding :][:, : rows.pixels, : columns.pixels]
        missing = [[0, rows.pixels - images.shape[1]], [0, columns.pixels - images.shape[2]]]
        return tf.pad(images, [[0, 0], *missing, [0, 0]])

    def blocks_at(self, blocks: tf.Tensor, shift: tuple[int, int]) -> tf.Tensor:
        """Returns one block of each window."""
        down, right = shift
        return blocks[:, down : down + self.rows.windows, right : right + self.columns.windows]

    def spread(self, of_windows: tf.Tensor, shift: tuple[int, int]) -> tf.Tensor:
        """Undoes `blocks_at`, with zeros for the other blocks."""
        down, right = shift
        paddings = [[down, self.rows.shifts - 1 - down], [right, self.columns.shifts - 1 - right]]
        return tf.pad(of_windows, [[0, 0], *paddings] + [[0, 0]] * (of_windows.shape.rank - 3))

    def kernel_to_blocks(self, kernel: tf.Tensor) -> tf.Tensor:
        """Turns `[height, width, channels, filters]` into `[shift, block_size, filters]`."""
        rows = self.rows
        columns = self.columns
        paddings = [[0, x.shifts * x.stride - x.size] for x in (rows, columns)]
        padded = tf.pad(kernel, [*paddings, [0, 0], [0, 0]])
        split = tf.reshape(padded, [rows.shifts, rows.stride, columns.shifts, -1])
        shape = len(self.shifts), self.block_size, -1
        return tf.reshape(tf.transpose(split, [0, 2, 1, 3]), shape)

    def kernel_from_blocks(self, blocks: tf.Tensor) -> tf.Tensor:
        """Undoes `kernel_to_blocks`."""
        rows = self.rows
        columns = self.columns
        split = tf.reshape(blocks, [rows.shifts, columns.shifts, rows.stride, -1])
        shape = rows.shifts * rows.stride, columns.shifts * columns.stride, self.channels, -1
        return tf.reshape(tf.transpose(split, [0, 2, 1, 3]), shape)[: rows.size, : columns.size]


def of_op(op: tf.Operation) -> SlidingWindows | None:
    """Returns the windows of a plain convolution, its gradients, or that of a max pooling.

    It is None for any other op, and for one that is dilated or grouped or has unknown shapes.
    """
    if op.type == "Conv2D":
        image = op.inputs[0]
        kernel = op.inputs[1]
        result = op.outputs[0]
    elif op.type == "Conv2DBackpropInput":
        image = op.outputs[0]
        kernel = op.inputs[1]
        result = op.inputs[2]
    elif op.type == "Conv2DBackpropFilter":
        image = op.inputs[0]
        kernel = op.outputs[0]
        result = op.inputs[2]
    elif op.type == "MaxPoolGrad":
        image = op.inputs[0]
        kernel = None
        result = op.inputs[2]
    else:
        return None
    if op.get_attr("data_format") != b"NHWC" or op.get_attr("padding") == b"EXPLICIT":
        return None
    if not all(x is None or x.shape.is_fully_defined() for x in (image, kernel, result)):
        return None

    if kernel is None:
        _, *size, depth = op.get_attr("ksize")
        is_plain = depth == 1
    else:
        *size, channels, _ = kernel.shape
        is_plain = channels == image.shape[3] and max(op.get_attr("dilations")) == 1
    return SlidingWindows(op, image.shape, size, result.shape) if is_plain else None
