"""Works out the episode flags of new frames, and stores them. No other part writes them."""

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._episodes import resets
from tfper._episodes.flags import bit, has
from tfper._episodes.streams import STREAMS, Values
from tfper._inputs import Options
from tfper._writing import Plan, Ring
from tfper._xla import Array, Variables, ops

_STEPS_AT_ONCE = 8


class EpisodeTracker:
    """Holds the flags of every stored frame.

    It also keeps those of each environment's newest frame, which outlive a clear, since the next
    frame's flags depend on them.
    """

    def __init__(self, variables: Variables, options: Options) -> None:
        self.stream = STREAMS[options.stored_autoreset](options)
        # The names are those in checkpoints.
        self.stored = Array(variables, "marks", tf.uint8, [options.capacity], rows=options.capacity)
        shape = [options.batch_size]
        self.newest = variables.declare("newest_marks", tf.uint32, shape, f.BREAK_AHEAD)

    def flags_of_add(self, plan: Plan, values: Values, known: tf.Tensor | None) -> tf.Tensor:
        """Returns the flags of the frames in an add, as `derive` does. It changes nothing."""
        newest = tf.cast(plan.read_state(self.newest), tf.int32)
        flags = self.derive(values, lambda flags: plan.previous(flags, newest), known)
        if known is None:
            return flags
        # If the last frame by hand was an end, a source's frames note that its reset step is due.
        is_owed_by_hand = resets.is_due_after(newest, unless=f.FROM_SOURCE | f.RECORDED)
        ahead = bit(is_owed_by_hand, f.RESET_AHEAD)
        return tf.where(has(known, f.FROM_SOURCE), flags | tf.repeat(ahead, plan.row_length), flags)

    def derive(
        self, values: Values, previous: ops.Function, known: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns the int32 flags of frames, from their fields and the frames before them.

        `previous` takes flags for all frames, and gives each frame those of the one before it.
        `known` has the flags that the fields cannot show. A source or a copy brings those, and for
        an add by hand it is None.

        END and TERMINAL come from a frame's own fields. A frame that is no END is a BOUNDARY if
        it is known to be one, or if its stream says so: by `step_type` in a `Trajectory`, after an
        END and no break under "next_step", and never under "same_step". After an END by hand, the
        next frame by hand is its reset step even if a source's frames lie between. The other flags
        follow from this table:

            before it comes   it is a BOUNDARY   START   BREAK   FIRST
            a break           either             yes     yes     no
            a BOUNDARY        either             yes     no      yes
            an END            no                 yes     no      yes
            an END            yes                no      no      no
            any other frame   either             no      no      no

        After a BOUNDARY that is also a BREAK, the frame is a START but no FIRST. In a
        `Trajectory`, FIRST comes from `step_type` instead, and makes its frame a START.
        """
        end, terminal = self.stream.ends(values)
        flags = bit(end, f.END) + bit(terminal, f.TERMINAL)
        by_hand = known is None
        if known is None:
            known = tf.zeros_like(flags)
        flags += known & (f.FROM_SOURCE | f.RECORDED)
        before = previous(flags)
        has_other_sender = has(before ^ known, f.FROM_SOURCE)  # Just one of the two is by hand.
        broken = has_other_sender | has(before, f.BREAK_AHEAD) | has(known, f.BREAK)
        if by_hand:
            broken |= has(before, f.RESTORED)
        after_end = has(before, f.END)

        is_reset_due = resets.is_due_after(before) if by_hand else after_end & ~broken
        boundary = self.stream.boundaries(values, is_reset_due, end)
        boundary |= has(known, f.BOUNDARY) & ~end
        flags += bit(boundary, f.BOUNDARY) + bit(broken, f.BREAK)

        after_boundary = has(previous(flags), f.BOUNDARY)
        after_episode = after_boundary | (after_end & ~boundary)
        # A copy flags its oldest frame as a boundary frame if it merely might be one. So the frame
        # after that is not known to be an episode's first.
        in_doubt = after_boundary & has(previous(flags), f.BREAK)
        first = self.stream.firsts(values, after_episode & ~broken & ~in_doubt)
        flags += bit(first | after_episode | broken, f.START) + bit(first, f.FIRST)
        return flags + bit(boundary if self.stream.has_boundaries else end, f.LAST)

    def add(self, plan: Plan, flags: tf.Tensor) -> None:
        """Stores the flags of new frames."""
        flags = ops.materialize_on_cpu(tf.cast(flags & f.NEWEST, tf.uint32))
        self.stored.write(plan.slots, tf.cast(flags & f.STORED, tf.uint8))
        plan.write_state(self.newest, flags)

    def mark_newest(self, chosen: tf.Tensor, flag: int) -> None:
        """Gives a flag to the newest frame of each environment for which `chosen` is true."""
        self.newest.assign(self.newest.read() | tf.cast(bit(chosen, flag), tf.uint32))

    def owes_reset(self) -> tf.Tensor:
        """Whether the next frame by hand may be a reset step, for each environment."""
        return resets.is_due_after(tf.cast(self.newest.read(), tf.int32))

    def mark_restored(self, chosen: tf.Tensor, owed_reset: tf.Tensor, by_copy: bool) -> None:
        """Makes the next frames of the chosen environments come after a break, from any sender.

        It follows a restore, a clear or a copy. `owed_reset` is what `owes_reset` gave before that.
        `Trajectory`s that are added by hand mark their episodes' starts, so they need the break
        only after a copy, whose frames may be from other environments.
        """
        newest = self.newest.read()
        flags = tf.cast(newest, tf.int32) & ~f.FROM_SOURCE
        if by_copy or not self.stream.marks_starts:
            flags |= f.RESTORED | bit(owed_reset, f.RESET_BEFORE_RESTORE)
        self.newest.assign(tf.where(chosen, tf.cast(flags, tf.uint32), newest))

    def forget_restore(self) -> None:
        """Takes back RESTORED and RESET_BEFORE_RESTORE."""
        self.newest.assign(self.newest.read() & (f.NEWEST | f.BREAK_AHEAD))

    def same_episode(self, ring: Ring, windows: tf.Tensor) -> tf.Tensor:
        """Whether each slot of `[..., num_steps]` windows holds a frame of the first one's episode.

        That ends at the next START, or with the environment's newest frame.
        """
        steps = tf.range(windows.shape.as_list()[-1])
        starts = self.stored.read(tf.reshape(windows, [-1]), lambda flags: has(flags, f.START))
        is_stored = ring.has_followers(windows[..., :1], tf.minimum(steps, ring.length))
        stops = (tf.reshape(starts, tf.shape(windows)) | ~is_stored) & (steps > 0)
        return steps < tf.reduce_min(tf.where(stops, steps, tf.size(steps)), -1, keepdims=True)

    def run_lengths(
        self, ring: Ring, slots: tf.Tensor, limit: tf.Tensor, forwards: tf.Tensor
    ) -> tf.Tensor:
        """Counts the frames of each slot's episode that lie after it, or else before it.

        At least `limit` frames must be stored in that direction, and no more are counted. The loop
        ends once every row has reached its limit or its episode's edge.
        """

        def count(all_flags: tf.Tensor, slots: tf.Tensor) -> tf.Tensor:
            # A step leaves the episode if the later of its two frames is a START.
            first = ops.materialize(tf.where(forwards, ring.later(slots, 1), slots))
            stride = tf.where(forwards, ring.num_environments, -ring.num_environments)

            def look(done: tf.Tensor, limit: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                steps = tf.minimum(done + tf.range(_STEPS_AT_ONCE), ring.length - 1)
                visited = first[:, None] + stride[:, None] * steps
                visited += tf.where(visited < 0, ring.capacity, 0)
                visited -= tf.where(visited >= ring.capacity, ring.capacity, 0)
                is_start = has(tf.gather(all_flags, ops.materialize(visited)), f.START)
                edges = tf.reduce_min(tf.where(is_start, steps, ring.length), 1)
                return done + _STEPS_AT_ONCE, tf.minimum(limit, edges)

            return tf.while_loop(lambda done, x: done < tf.reduce_max(x), look, (0, limit))[1]

        return self.stored.inspect(count, slots)
