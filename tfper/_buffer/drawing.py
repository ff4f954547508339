"""Checks what is to be drawn, has the shards draw it, and says why if they cannot."""

import contextlib
import warnings
from typing import Any

import tensorflow as tf

from tfper._buffer.shard import Shard
from tfper._inputs import checks
from tfper._inputs.beta import Beta
from tfper._sampling import draws
from tfper._sampling.draws import Batch, Cause, Draw, SampleInfo
from tfper._state.placement import Placement
from tfper._xla import ops, sessions
from tfper._xla.sizes import Count


class Drawer:
    """The way out of a buffer."""

    def __init__(self, placement: Placement[Shard]) -> None:
        self._placement, self._options = placement, placement.owner.options

    def sample(self, count: Any, num_steps: Any, beta: Beta) -> tuple[Any, SampleInfo]:
        self._placement.require_one_shard("sample")
        fields, num_steps = self._options.fields, self._check_num_steps(num_steps)
        if count is not None:
            count = checks.count("sample_batch_size", count)
        row_bytes = (num_steps or 1) * (fields.num_bytes + 8) + 16
        with checks.result_fits(
            "sample_batch_size or num_steps", 1 if count is None else count, row_bytes
        ):
            batch = self._draw(count, num_steps, beta)
        counted = self._report_masked(batch, num_steps or 1)
        return sessions.after(counted, (fields.pack(batch.values), batch.info))

    def can_sample(self, num_steps: Any) -> tf.Tensor:
        num_steps = self._check_num_steps(num_steps) or 1
        return self._placement.run_jointly(Shard.can_sample, {"num_steps": num_steps}, _any_shard)

    def _draw(self, count: int | tf.Tensor | None, num_steps: int | None, beta: Beta) -> Batch:
        def draw(rows: Count | None) -> Batch:
            return self._placement.run_jointly(
                Shard.draw,
                {"count": rows, "num_steps": num_steps, "count_masked": ops.under_xla()},
                Draw.weigh,
                beta=beta.current() if weighted else 0.0,
                undivided=count is None and self._options.normalize == "batch",
                for_asserts=not (tf.executing_eagerly() or ops.under_xla()),
            )

        weighted = self._placement.owner.sampler.mass_rule.weighted
        return draw(None) if count is None else self._placement.sizes.counted(draw, count)

    def _check_num_steps(self, num_steps: Any) -> int | None:
        fixed = self._options.num_steps
        if num_steps is None:
            return None if fixed == 1 else fixed
        num_steps = checks.positive_int("num_steps", num_steps)
        if fixed not in (None, num_steps):
            raise ValueError(
                f"num_steps is {num_steps}, but the buffer was built with num_steps={fixed}. Leave "
                "it out of either."
            )
        if num_steps > 1 and self._options.overlooks_flags:
            warnings.warn(
                "Windows may cross the ends of episodes, since terminated and truncated are read "
                'only with the option autoreset. Pass that, or windows="any".',
                stacklevel=5,
            )
        return num_steps

    def _report_masked(self, batch: Batch, num_steps: int) -> Any:
        """Outside XLA, raises if no shard could draw, and counts the rows if only others could."""
        if ops.under_xla() or (tf.executing_eagerly() and not int(batch.cause)):
            return []
        with contextlib.ExitStack() as passed:
            for known, absent in zip(
                draws.FAULTS, batch.absent or draws.absent_faults(batch.cause), strict=True
            ):
                message = draws.explain(known, num_steps, self._options.max_length)
                passed.enter_context(checks.require(absent, message))
            if self._placement.count == 1:
                return [tf.no_op()] if sessions.in_use() else []
            masked = tf.where(tf.equal(batch.cause, Cause.NONE), 0, tf.size(batch.info.keys))
            return self._placement.run(Shard.add_masked_rows, rows=masked)


def _any_shard(_: tuple[()], summaries: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(summaries > 0)
