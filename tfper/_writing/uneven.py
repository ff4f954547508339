"""A ring whose environments each have a write position of their own.

Slots, ids and keys are laid out as in `Ring`. So whatever is asked of a frame is answered by the
lockstep ring that has made as many adds as that frame's environment.
"""

import tensorflow as tf

from tfper._writing.ring import Ring


class UnevenRing(Ring):
    """`adds` has an element for each environment."""

    @property
    def size(self) -> tf.Tensor:
        return tf.cast(tf.reduce_sum(self.lengths), tf.int32)

    @property
    def longest(self) -> tf.Tensor:
        return tf.reduce_max(self.lengths)

    @property
    def next_key(self) -> tf.Tensor:
        return self.first_key + tf.reduce_max(self.adds) * self.environments

    def adds_of(self, environments: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.adds, environments)

    def newest(self, environments: tf.Tensor) -> tf.Tensor:
        return self._lockstep(environments).newest(environments)

    def slots_in(self, other: Ring, slots: tf.Tensor) -> tf.Tensor:
        own = self._at(slots)
        return own.slots_in(own.longer(other.length - self.length), slots)

    def holds(self, slots: tf.Tensor) -> tf.Tensor:
        return self._at(slots).holds(slots)

    def has_followers(self, slots: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        return self._at(slots).has_followers(slots, count)

    def keys(self, slots: tf.Tensor) -> tf.Tensor:
        return self._at(slots).keys(slots)

    def ids(self, slots: tf.Tensor) -> tf.Tensor:
        return self._at(slots).ids(slots)

    def locate(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        since = tf.maximum(keys, self.first_key) - self.first_key
        environments = tf.cast(tf.truncatemod(since, self.environments), tf.int32)
        return self._lockstep(environments).locate(keys)

    def _at(self, slots: tf.Tensor) -> Ring:
        return self._lockstep(self.environments_of(slots))

    def _lockstep(self, environments: tf.Tensor) -> Ring:
        return Ring(self.environments, self.length, self.adds_of(environments), self.first_key)
