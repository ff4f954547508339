"""A block: frames with a row for each environment, which one program adds."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfper._episodes import flags as f
from tfper._inputs.packing import PackedInputs

Errors = dict[int, tf.Tensor | None]
"""The errors that come with new frames, by sampler. Without them a sampler uses its default."""
OWN_SAMPLER = 0
"""The index of the buffer's own sampler."""

_FLAG_BITS = f.RECORDED.bit_length()


class Block(NamedTuple):
    """The tensors of the first four fields are `[rows, length, ...]`."""

    inputs: PackedInputs
    priorities: Errors
    known_flags: tf.Tensor | None = None
    """The episode flags that the fields do not show. Frames that are added by hand have none."""
    finals: list[tf.Tensor] | None = None
    """The flat final observations. With them, a boundary frame is put after each end."""
    environments: tf.Tensor | None = None
    """The environment of each row, or None for all in their order."""
    steps: tf.Tensor | None = None
    """How many frames each row has. The rest of the row may be anything.

    If it is None, `inputs` has one more field, which `pack_steps_and_flags` has made.
    """


def pack_steps_and_flags(steps: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Returns an int32 for each frame, so that a whole block can travel as one tensor."""
    return flags + (steps[:, None] << _FLAG_BITS)


def unpack_steps_and_flags(words: tf.Tensor, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Undoes `pack_steps_and_flags`, whose result has been flattened. The flags stay flat."""
    first_of_each_row = tf.reshape(words, [rows, words.shape[0] // rows])[:, 0]
    return tf.truncatediv(first_of_each_row, 1 << _FLAG_BITS), words & ((1 << _FLAG_BITS) - 1)
