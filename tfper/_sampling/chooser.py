"""Chooses the windows of a batch, and counts the draws."""

import tensorflow as tf

from tfper._inputs.options import Options
from tfper._sampling.draws import Cause, Draw
from tfper._sampling.sampler import Sampler
from tfper._writing.ring import NO_KEY, Ring
from tfper._xla.sizes import Count
from tfper._xla.variables import Variables


class Chooser:
    """The random state of a shard. Only a draw that finds a window moves it on."""

    def __init__(self, variables: Variables, options: Options, sampler: Sampler) -> None:
        self._sampler = sampler
        self._seed = variables.declare("seed", tf.int64, initial=options.seed)
        self._draws = variables.declare("draws", tf.int64)
        self.masked_rows = variables.declare("masked_rows", tf.int64)

    def choose(
        self,
        ring: Ring,
        replica: tf.Tensor,
        count: Count | None,
        num_steps: int | None,
        count_masked: bool,
    ) -> tuple[tf.Tensor, Draw]:
        """Returns the slots of all frames in the windows, and a `Draw` without their values.

        A `count` or `num_steps` of None leaves that axis out.
        """
        sampler = self._sampler
        enough = sampler.windows.has_frames(ring, num_steps or 1)
        counter = tf.stack([self._draws.read(), tf.cast(replica, tf.int64)])
        slots, mass, total = sampler.draw(self._seed.read(), counter, count or Count(1))
        drawn = enough & (total > 0)
        self._draws.add(drawn)
        if count_masked:
            self.masked_rows.add(tf.where(drawn, 0, tf.size(slots)))

        rows = [] if count is None else [count.computed]
        slots, mass = tf.reshape(slots, rows), tf.reshape(mass, rows)
        starts, steps = (slots, 0) if num_steps is None else (slots[..., None], tf.range(num_steps))
        num_allowed = sampler.windows.num_allowed.read()
        cause = tf.where(num_allowed > 0, Cause.ALL_ZERO, Cause.RULED_OUT)
        cause = tf.where(enough, cause, tf.where(ring.longest > 0, Cause.TOO_FEW, Cause.EMPTY))
        return ring.later(starts, steps), Draw(
            values=[],
            ids=tf.where(drawn, ring.ids(starts) + tf.cast(steps, tf.int64), -1),
            keys=tf.where(drawn, ring.keys(slots), NO_KEY),
            cause=tf.where(drawn, Cause.NONE, cause),
            shares=mass / total,
            log_shares=tf.math.log(mass) - tf.math.log(total),
            least_log_share=tf.math.log(sampler.least_mass(mass)) - tf.math.log(total),
            num_windows=tf.cast(num_allowed, tf.float32),
        )
