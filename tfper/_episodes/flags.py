"""The episode flags: bits that say where a frame stands in its episode, for every kind of stream.

An episode that ends by a terminal, one that is cut short by `end_episodes`, and the next:

    frame    a0      a1   a2             a3         b0      b1   c0
    flags    START   -    END TERMINAL   BOUNDARY   START   -    START BREAK

Checkpoints hold these bits, so their values must stay as they are.
"""

import tensorflow as tf

START = 1
"""The frame does not follow from the one before: an episode begins, or the stream has broken."""
BREAK = 2
"""The stream broke before it: it follows `end_episodes`, a loss, a restore or another sender's
frame, is its environment's very first frame, or is the oldest frame of a copy."""
END = 4
"""Its step is the last of its episode, by a terminal or by a time limit."""
TERMINAL = 8
"""That end is a true terminal, so no value is bootstrapped from what follows."""
BOUNDARY = 16
"""It holds only an episode's last observation. No step was taken from it."""

STORED = START | BREAK | END | TERMINAL | BOUNDARY
"""The flags that are kept for each frame."""

UNSURE = 32
"""Its sender cannot know whether it is a reset step. Only the receiver sees this flag."""
FIRST = 128
"""The frame is known to hold an episode's first observation, as a START after a break may not.
This flag is not stored."""
LAST = 256
"""No frame of its episode can follow it: it is a BOUNDARY, or an END in a stream without those.
This flag is not stored."""

# These are kept only for each environment's newest frame.
BREAK_AHEAD = 64
"""The next frame comes after a break."""
FROM_SOURCE = 512
"""A `Sender` has added it, and not the user by hand. A clear or a restore forgets this."""
RECORDED = 1024
"""Its source stores the boundary frames itself, so no other sender will bring its reset step."""
RESET_AHEAD = 2048
"""The last frame by hand was an end, and its reset step is still to come. A source has added
frames in between."""
RESTORED = 4096
"""The buffer has since been restored, cleared or copied into. The next frame by hand comes after
a break."""
RESET_BEFORE_RESTORE = 8192
"""Before that restore, the last frame by hand was an end. The next may be its reset step.
`continue_episodes` takes back this flag and RESTORED, but not RESET_AHEAD."""
NEWEST = STORED | FROM_SOURCE | RECORDED | RESET_AHEAD
"""The flags that an add keeps for its last frame. The others above are set between two adds."""


def has(flags: tf.Tensor, bits: int) -> tf.Tensor:
    """Whether any of `bits` is set."""
    return tf.not_equal(tf.cast(flags, tf.int32) & bits, 0)


def bit(condition: tf.Tensor, value: int) -> tf.Tensor:
    """Returns int32 flags that are `value` where `condition` is true, and 0 elsewhere."""
    return tf.cast(condition, tf.int32) * value
