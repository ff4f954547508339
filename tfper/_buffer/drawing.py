"""Checks the arguments of a draw, runs it on the shards, and says why if they find nothing."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tfper._buffer.core import Core
from tfper._inputs import Fields, Options, checks
from tfper._sampling import draws
from tfper._sampling.draws import SampleInfo
from tfper._shard.shard import Drawn, Shard
from tfper._shard.transitions import Request, Transitions, draw_transitions, note_n_step
from tfper._types import FieldName, Nest, Size, TensorLike
from tfper._xla import Arguments, Count, Program, internals, sessions


class _Weighed(NamedTuple):
    items: Nest
    info: SampleInfo
    cause: tf.Tensor
    """The `Cause` to raise for. It is `()` while it travels in the `steps` of transitions."""


def draw(
    core: Core, program: Program, arguments: Arguments, count: TensorLike | None, row_bytes: int
) -> tuple[Nest, SampleInfo]:
    """Runs a program like `Shard.sample` for `count` rows. Returns its items, and their info.

    Outside XLA, it raises if no shard finds anything to draw.
    """
    placement = core.placement
    rows = None if count is None else checks.count("sample_batch_size", count)
    under_xla = internals.under_xla()
    has_one_shard = placement.num_shards == 1
    # Each int32 result makes the host wait for an accelerator, so `steps` carries the cause.
    host_waits = not (under_xla or placement.on_cpu)
    cause_in_steps = host_waits and has_one_shard and program is draw_transitions
    undivided = rows is None and core.options.normalize == "batch"
    is_weighted = placement.owner.samplers[core.index].mass_rule.weighted

    def run(count: Count | None) -> _Weighed:
        first = {"count": count, "count_masked": under_xla, "index": core.index, **arguments}
        beta = core.beta.current() if is_weighted else 0.0
        return placement.run_jointly(
            program, first, _weigh, beta=beta, undivided=undivided, cause_in_steps=cause_in_steps
        )

    name = "sample_batch_size or num_steps" if "num_steps" in arguments else "sample_batch_size"
    with checks.result_fits(name, 1 if rows is None else rows, row_bytes):
        weighed = run(None) if rows is None else placement.sizes.call_with_count(run, rows)
    if under_xla:  # It cannot raise, and the sampler has counted any masked rows.
        return weighed.items, weighed.info

    items, info, cause = _with_cause_from_steps(weighed) if cause_in_steps else weighed
    if tf.executing_eagerly() and has_one_shard and int(cause) == draws.Cause.NONE:
        return items, info
    with _require_rows(cause, arguments.get("num_steps") or 1, core.options):
        effects = [tf.no_op()] if sessions.in_use() else []
        if not has_one_shard:  # This shard's rows are masked if only others could draw.
            effects = placement.run(Shard.count_masked_rows, keys=info.keys, index=core.index)
    return sessions.after(effects, (items, info))


def check_num_steps(options: Options, num_steps: int | None) -> int | None:
    """Returns the window length of a draw, or None if its items are to have no time axis."""
    fixed = options.num_steps
    if num_steps is None:
        num_steps = None if fixed == 1 else fixed
    else:
        num_steps = checks.positive_int("num_steps", num_steps)
        if fixed not in (None, num_steps):
            raise ValueError(
                f"num_steps is {num_steps}, but the buffer was built with num_steps={fixed}. "
                "Leave it out of either."
            )
    if (num_steps or 1) > 1:
        options.refuse_unread_episodes()
    return num_steps


def check_request(
    core: Core,
    method: str,
    n_step: TensorLike,
    gamma: TensorLike,
    max_n_step: int | None,
    reward: FieldName,
    names: Iterable[FieldName] | None,
) -> Request:
    """Checks the arguments of a `method` that returns transitions."""
    core.placement.require_one_shard(method)
    options = core.options
    fields = options.fields
    if options.windows != "transitions":
        raise ValueError(
            f'{method} needs a buffer or sampler built with windows="transitions", but this '
            f"one has windows={options.windows!r}."
        )
    reward_index = fields.index_of("reward", reward)
    chosen = fields.select(names)
    reward_dtype = fields.specs[reward_index].dtype
    if reward_dtype.is_complex:
        raise TypeError(f"reward names the complex field {reward!r}. Name a real one.")
    steps, most = _check_n_step(n_step, max_n_step, options.max_length)
    gamma = checks.fraction(
        "gamma", gamma, tf.float64 if reward_dtype == tf.float64 else tf.float32
    )
    next_fields = fields.without(core.sink.step_fields, chosen)
    if not tf.executing_eagerly():
        paths = fields.paths if next_fields is None else [fields.paths[i] for i in next_fields]
        core.sink.traced_fields.update(path[0] for path in paths)
    return Request(steps, gamma, most, reward_index, chosen, next_fields)


def transition_bytes(fields: Fields, request: Request) -> int:
    """Returns the memory that one transition takes, with its rewards and its info."""
    rewards = request.max_n_step * fields.bytes_of([request.reward])
    return 2 * fields.bytes_of(request.fields) + rewards + 32


def nested(fields: Fields, batch: Transitions, n_step: TensorLike) -> Transitions:
    """Returns transitions whose frames are nested like the spec, and no longer flat lists."""
    note_n_step(batch, n_step)
    frame = fields.unflatten(batch.frame)
    next_frame = fields.unflatten(batch.next_frame)
    return Transitions(frame, next_frame, batch.returns, batch.discounts, batch.steps)


def any_shard(_: tuple[()], summaries: tf.Tensor, least: Size) -> tf.Tensor:
    """Ends `can_sample`: whether any shard can draw, and all together hold `least` frames."""
    frames = tf.reduce_sum(tf.cast(summaries[:, 1:], tf.int64))
    return tf.reduce_any(summaries[:, 0] > 0) & (frames >= least)


def among_shards(shares: tf.Tensor, summaries: tf.Tensor) -> tf.Tensor:
    """Ends `probabilities`: divides one shard's shares by the number of shards that can draw."""
    return tf.math.divide_no_nan(shares, tf.reduce_sum(summaries))


def _check_n_step(n_step: TensorLike, max_n_step: int | None, max_length: int) -> tuple[Size, int]:
    """Returns the number of steps, and the most that the program is to be compiled for."""
    known = None if tf.is_tensor(n_step) else checks.positive_int("n_step", n_step)
    if max_n_step is None:
        if known is None:
            raise ValueError("An n_step that is a tensor or variable needs max_n_step. Pass that.")
        most = min(known, max_length)
        return most, most
    max_n_step = checks.positive_int("max_n_step", max_n_step)
    if known and known > max_n_step:
        raise ValueError(f"n_step is {known}, above max_n_step={max_n_step}. Raise max_n_step.")
    steps = checks.integers("n_step", known or n_step)
    if not steps.shape.is_compatible_with([]):
        raise ValueError(f"n_step must be a scalar, not of shape {steps.shape}.")
    most = min(max_n_step, max_length)
    return tf.cast(tf.clip_by_value(tf.reshape(steps, []), 1, most), tf.int32), most


def _weigh(
    drawn: Drawn, summaries: tf.Tensor, beta: TensorLike, undivided: bool, cause_in_steps: bool
) -> _Weighed:
    """Gives one shard's rows their info. `summaries` has a row for each shard."""
    info, cause = drawn.draw.weigh(summaries, beta, undivided)
    if cause_in_steps:  # If there is a cause, all steps are 0.
        return _Weighed(drawn.items._replace(steps=drawn.items.steps - cause), info, ())
    return _Weighed(drawn.items, info, cause)


def _with_cause_from_steps(weighed: _Weighed) -> _Weighed:
    with tf.device("CPU:0"):
        steps = tf.identity(weighed.items.steps)
        cause = tf.maximum(-tf.reduce_min(steps), 0)
    return _Weighed(weighed.items._replace(steps=steps), weighed.info, cause)


def _require_rows(
    cause: tf.Tensor, num_steps: int, options: Options
) -> contextlib.AbstractContextManager[None]:
    """Raises, and explains the cause, unless some shard has found rows to draw."""
    with tf.device("CPU:0"):  # So that the cause is the only value which the host waits for.
        messages = [draws.explain(failure, num_steps, options) for failure in draws.Cause]
        message = messages[int(cause)] if tf.executing_eagerly() else tf.gather(messages, cause)
        found = tf.equal(cause, draws.Cause.NONE)
    return checks.require(found, message)
