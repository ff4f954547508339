"""Decides whether a frame is a reset step.

Under `autoreset="next_step"`, the step after an episode's end only resets the environment. Its
frame holds the episode's last observation, and no draw may start on it:

    frame         a0  a1  a2   a3  b0
    is an end      .   .   x    .   .
    reset step     .   .   .    x   .

No field marks such a frame. Only the frame before it tells, so the functions here differ in what
they still know of that frame.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfper._episodes import flags as f
from tfper._inputs import Leaf, Options


def is_reset_step(after_end: tf.Tensor, is_end: tf.Tensor) -> tf.Tensor:
    """Whether each frame is a reset step. A frame that is itself an end has taken a real step."""
    return after_end & ~is_end


def is_due_after(flags: tf.Tensor, unless: int = f.RECORDED) -> tf.Tensor:
    """Whether the next frame may be the reset step of a stored frame with these int32 flags.

    An end calls for no reset step if a break follows it, or if it has one of the flags `unless`.
    """
    has_ended = tf.equal(flags & (f.END | f.BREAK_AHEAD | unless), f.END)
    return has_ended | f.has(flags, f.RESET_AHEAD | f.RESET_BEFORE_RESTORE)


def may_be_reset_step(ids: tf.Tensor, is_oldest: tf.Tensor) -> tf.Tensor:
    """Whether the frame before each one, which might have been an end, has been overwritten.

    An id counts the frames that the environment had added before, so id 0 never had such a frame.
    """
    return is_oldest & (ids > 0)


def flags_after(options: Options, leaves: Sequence[Leaf], outer: Sequence[int]) -> np.ndarray:
    """Returns, for each of a sender's steps, the int32 flags that it gives to the next frame.

    `leaves` are the flat fields of the steps, with the leading axes `outer`.
    """
    if options.autoreset != "next_step":
        return np.zeros(outer, np.int32)
    return options.ends(leaves, outer) * np.int32(f.BOUNDARY)


def flags_after_loss(options: Options) -> int:
    """Returns the flags for the frame after a lost step, which may have been an end."""
    return f.BOUNDARY if options.autoreset == "next_step" else 0
