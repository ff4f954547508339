"""Checks the arguments of a draw, runs it on the shards, and says why if they find nothing."""

from typing import Any

import tensorflow as tf

from tfper._inputs import Beta, Options, checks
from tfper._sampling import draws
from tfper._sending.receiver import Receiver
from tfper._shard.shard import Shard
from tfper._shard.transitions import Request, Transitions, draw_transitions, note_n_step
from tfper._state.placement import Placement
from tfper._xla import Arguments, Count, Program, internals, sessions


class Drawing:
    """What the methods that draw have in common."""

    _placement: Placement[Shard]
    _sink: Receiver
    _options: Options
    _beta: Beta
    _index = 0
    """The index of its sampler in `Shard.samplers`."""

    def _check_transitions(
        self, method: str, n_step: Any, gamma: Any, max_n_step: Any, reward: Any, names: Any
    ) -> tuple[Arguments, int]:
        """Returns the arguments for a program that gathers transitions, and the bytes of a row."""
        self._placement.require_one_shard(method)
        options, fields = self._options, self._options.fields
        if options.windows != "transitions":
            raise ValueError(
                f'{method} needs a buffer or sampler built with windows="transitions", but this '
                f"one has windows={options.windows!r}."
            )
        name, reward, chosen = reward, fields.index_of("reward", reward), fields.select(names)
        if fields.specs[reward].dtype.is_complex:
            raise TypeError(f"reward names the complex field {name!r}. Name a real one.")
        is_double = fields.specs[reward].dtype == tf.float64
        n_step, most = _check_n_step(n_step, max_n_step, options.max_length)
        gamma = checks.fraction("gamma", gamma, tf.float64 if is_double else tf.float32)
        next_fields = fields.without(self._sink.step_fields, chosen)
        if not tf.executing_eagerly():
            paths = fields.paths if next_fields is None else [fields.paths[i] for i in next_fields]
            self._sink.traced_fields |= {path[0] for path in paths}
        request = Request(most, reward, chosen, next_fields)
        arguments = {"n_step": n_step, "gamma": gamma, "request": request}
        return arguments, 2 * fields.bytes_of(chosen) + most * fields.bytes_of([reward]) + 32

    def _nested(self, batch: Transitions, n_step: Any) -> Transitions:
        """Returns transitions whose frames are nested like the spec, and no longer flat lists."""
        note_n_step(batch, n_step)
        frame, next_frame = map(self._options.fields.unflatten, batch[:2])
        return Transitions(frame, next_frame, *batch[2:])

    def _draw(self, program: Program, arguments: Arguments, count: Any, row_bytes: int) -> Any:
        """Runs a program like `Shard.sample` for `count` rows. Returns its items, and their info.

        Outside XLA, it raises if no shard finds anything to draw.
        """
        placement, index, options, beta = self._placement, self._index, self._options, self._beta
        num_steps = arguments.get("num_steps") or 1
        count = None if count is None else checks.count("sample_batch_size", count)
        under_xla, eager = internals.under_xla(), tf.executing_eagerly()

        # Each int32 result makes the host wait for an accelerator, so `steps` carries the cause.
        cause_in_steps = program is draw_transitions and placement.num_shards == 1
        cause_in_steps &= not (under_xla or placement.owner.variables.tuning.on_cpu)
        undivided = count is None and options.normalize == "batch"
        weighing = {"undivided": undivided, "cause_in_steps": cause_in_steps}

        def run(rows: Count | None) -> Any:
            first = {"count": rows, "count_masked": under_xla, "index": index, **arguments}
            exponent = beta.current() if placement.owner.samplers[index].mass_rule.weighted else 0.0
            return placement.run_jointly(program, first, _weigh, beta=exponent, **weighing)

        name = "sample_batch_size" + " or num_steps" * ("num_steps" in arguments)
        with checks.result_fits(name, 1 if count is None else count, row_bytes):
            result = run(None) if count is None else placement.sizes.call_with_count(run, count)
        items, info, cause = result
        if under_xla:  # It cannot raise, and the sampler has counted any masked rows.
            return items, info
        if cause_in_steps:
            with tf.device("CPU:0"):
                items = items._replace(steps=tf.identity(items.steps))
                cause = tf.maximum(-tf.reduce_min(items.steps), 0)
        if eager and placement.num_shards == 1 and not int(cause):
            return items, info

        with tf.device("CPU:0"):  # So that the cause is the only value which the host waits for.
            messages = [draws.explain(failure, num_steps, options) for failure in draws.Cause]
            message = messages[int(cause)] if eager else tf.gather(messages, cause)
            found = tf.equal(cause, draws.Cause.NONE)
        with checks.require(found, message):
            effects = [tf.no_op()] if sessions.in_use() else []
            if placement.num_shards > 1:  # This shard's rows are masked if only others could draw.
                effects = placement.run(Shard.count_masked_rows, keys=info.keys, index=index)
        return sessions.after(effects, (items, info))

    def _check_num_steps(self, num_steps: Any) -> int | None:
        """Returns the window length of a draw, or None if its items are to have no time axis."""
        fixed = self._options.num_steps
        if num_steps is None:
            num_steps = None if fixed == 1 else fixed
        elif fixed not in (None, num_steps := checks.positive_int("num_steps", num_steps)):
            raise ValueError(
                f"num_steps is {num_steps}, but the buffer was built with num_steps={fixed}. "
                "Leave it out of either."
            )
        if (num_steps or 1) > 1:
            self._options.refuse_unread_episodes()
        return num_steps


def _check_n_step(n_step: Any, max_n_step: Any, max_length: int) -> tuple[tf.Tensor | int, int]:
    """Returns the number of steps, and the most that the program is to be compiled for."""
    if not tf.is_tensor(n_step):
        n_step = checks.positive_int("n_step", n_step)
    if max_n_step is None:
        if tf.is_tensor(n_step):
            raise ValueError("An n_step that is a tensor or variable needs max_n_step. Pass that.")
        return (most := min(n_step, max_length)), most
    max_n_step = checks.positive_int("max_n_step", max_n_step)
    if isinstance(n_step, int) and n_step > max_n_step:
        raise ValueError(f"n_step is {n_step}, above max_n_step={max_n_step}. Raise max_n_step.")
    n_step, most = checks.integers("n_step", n_step), min(max_n_step, max_length)
    if not n_step.shape.is_compatible_with([]):
        raise ValueError(f"n_step must be a scalar, not of shape {n_step.shape}.")
    return tf.cast(tf.clip_by_value(tf.reshape(n_step, []), 1, most), tf.int32), most


def _weigh(drawn: Any, summaries: Any, beta: Any, undivided: bool, cause_in_steps: bool) -> Any:
    """Returns a shard's items, their info, and the `Cause` of an error or NONE."""
    values, draw = drawn
    info, cause = draw.weigh(summaries, beta, undivided)
    if cause_in_steps:
        return values._replace(steps=values.steps - cause), info, None
    return values, info, cause


def any_shard(_: tuple[()], summaries: tf.Tensor, least: Any) -> tf.Tensor:
    frames = tf.reduce_sum(tf.cast(summaries[:, 1:], tf.int64))
    return tf.reduce_any(summaries[:, 0] > 0) & (frames >= least)


def among_shards(shares: tf.Tensor, summaries: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(shares, tf.reduce_sum(summaries))
