"""Keeps keys from being given out twice when a restore takes the counters back.

Such a restore begins a new generation. A key is its frame's number, plus a large offset for the
generation in which the frame was added. With offsets of 100, and a save after frame 2:

    before the restore   0  1  2    3    4
    after it             0  1  2  103  104  105

The keys 3 and 4 are then stale, and 0 to 2 still name their frames.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfper._xla import loops

REMEMBERED = 16
"""If a buffer holds frames of more generations than this, the oldest frames get other keys."""


class Generations(NamedTuple):
    first_keys: tf.Tensor
    """int64 `[environments, REMEMBERED]`: the first key of each generation, oldest first."""

    @property
    def stride(self) -> np.int64:
        """The offset of generation 1. As a multiple of the environments, it keeps `key % those`."""
        return np.int64(2**48 - 2**48 % int(self.first_keys.shape[0]))

    def keys(self, numbers: tf.Tensor) -> tf.Tensor:
        """Returns the keys of the frames with these numbers."""
        return loops.skip_unless(self.first_keys[0, -1] > 0, lambda: self._keys(numbers), numbers)

    def numbers(self, keys: tf.Tensor) -> tf.Tensor:
        """Undoes `keys`. It gives -1 for the key of a frame that a restore has taken back."""

        def look_up() -> tf.Tensor:
            numbers = tf.truncatemod(tf.maximum(keys, 0), self.stride)
            return tf.where(tf.equal(self._keys(numbers), keys), numbers, -1)

        return loops.skip_unless(self.first_keys[0, -1] > 0, look_up, keys)

    def with_new(self, numbers: tf.Tensor, above: tf.Tensor) -> tf.Tensor:
        """Returns `first_keys` with a generation from `numbers` on, past the key `above`."""
        generation = tf.minimum(tf.maximum(above, self.first_keys[0, -1]) // self.stride + 1, 32766)
        oldest = self.first_keys[:, 1:2]
        new = generation * self.stride + numbers[:, None]
        return tf.concat([oldest - oldest % self.stride, self.first_keys[:, 2:], new], 1)

    def _keys(self, numbers: tf.Tensor) -> tf.Tensor:
        environments = tf.truncatemod(numbers, int(self.first_keys.shape[0]))
        starts = tf.truncatemod(self.first_keys, self.stride)
        has_begun = tf.gather(starts, environments) <= numbers[..., None]
        return numbers + tf.reduce_max(tf.where(has_begun, (self.first_keys - starts)[0], 0), -1)
