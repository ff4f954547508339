"""The methods that a buffer and each of its other samplers have: draws and priorities."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfper._buffer import drawing
from tfper._buffer.core import Core
from tfper._inputs import Beta, checks
from tfper._inputs.keywords import BetaLike
from tfper._inputs.options import CHECKS, Options
from tfper._sampling.draws import SampleInfo
from tfper._shard import stats, transitions
from tfper._shard.shard import Exponents, Shard
from tfper._types import Effect, FieldName, Nest, Size, TensorLike
from tfper._xla import Program, sessions, without_autograph


@without_autograph
class SamplerMethods:
    """Draws from a buffer's frames, with one set of priorities and one random stream."""

    _core: Core

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("alpha", "beta"):
            object.__setattr__(self, name, value)  # `tf.Module` would track the value.
            return
        if name in CHECKS or name in ("data_spec", "capacity"):
            raise AttributeError(
                f"{name} cannot be changed. Pass it to the constructor of a new buffer, and fill "
                "that with copy_from."
            )
        super().__setattr__(name, value)

    @property
    def alpha(self) -> float | tf.Tensor:
        """The exponent of the priorities: a float, or in a graph a tensor. See `set_alpha`."""
        return _readable(self._exponents().alpha)

    @alpha.setter
    def alpha(self, value: TensorLike) -> None:
        _refuse_session("alpha", "Run the result of set_alpha.")
        self.set_alpha(value)

    @property
    def beta(self) -> float | tf.Tensor:
        """The exponent of the weights: a float, or in a graph a tensor.

        An assigned number replaces the constructor's `beta`, also in functions already traced.
        Checkpoints hold that number. Assign the constructor's schedule to follow it again.
        """
        assigned = self._exponents().assigned_beta
        return _readable(tf.where(assigned < 0, self._core.beta.current(), assigned))

    @beta.setter
    def beta(self, value: BetaLike) -> None:
        _refuse_session("beta", "Give the constructor a variable, and assign that.")
        if not (callable(value) or hasattr(value, "assign")):
            self._set_exponent("beta", Shard.set_beta, value)
        elif self._core.beta.follows(value):
            self._core.change(Shard.unset_beta, index=self._core.index)
        else:
            raise TypeError(
                "beta can only be assigned a number, or the constructor's own schedule, since "
                "functions already traced could not follow another. Give it to the constructor."
            )

    def sample(
        self,
        sample_batch_size: TensorLike | None,
        num_steps: int | None = None,
        *,
        fields: Iterable[FieldName] | None = None,
    ) -> tuple[Nest, SampleInfo]:
        """Draws windows of consecutive frames, with replacement.

        It returns items shaped `[sample_batch_size, num_steps, ...]`, and their `SampleInfo`. Each
        row follows the reported probabilities, so any slice of a batch is a fair batch.

        Args:
          sample_batch_size: The number of windows, or None for one without a batch axis.
          num_steps: The frames in a window. None selects the buffer's `num_steps`, and if that is
            None or 1, the items have no time axis. A change from the last draw's value costs a pass
            over the stored priorities, except under "transitions".
          fields: The names or paths of the fields to gather, or None for all. Others are None.

        Raises:
          InvalidArgumentError: If there is nothing to draw. XLA cannot raise, and returns masked
            rows instead: zeros, with weight 0 and key -1.
          ValueError: If the result would take more than 2^35 bytes.
        """
        self._core.placement.require_one_shard("sample")
        spec = self._core.options.fields
        num_steps = drawing.check_num_steps(self._core.options, num_steps)
        chosen = spec.select(fields)
        arguments = {"num_steps": num_steps, "fields": chosen}
        row_bytes = (num_steps or 1) * (spec.bytes_of(chosen) + 8) + 16  # With the row's info.
        values, info = drawing.draw(
            self._core, Shard.sample, arguments, sample_batch_size, row_bytes
        )
        return spec.unflatten(values), info

    def sample_transitions(
        self,
        sample_batch_size: TensorLike | None,
        n_step: TensorLike = 1,
        *,
        gamma: TensorLike,
        max_n_step: int | None = None,
        reward: FieldName = "reward",
        fields: Iterable[FieldName] | None = None,
    ) -> tuple[transitions.Transitions, SampleInfo]:
        """Draws n-step `Transitions` with replacement, and returns them and their `SampleInfo`.

        It needs `windows="transitions"`. With nothing to draw, it does as `sample` does.
        Every usable step can be drawn: each terminal, and each step whose next frame is stored. A
        return is shortened at a time limit, at a break and at the newest frame. In a `Trajectory`,
        each step's `discount` also multiplies all that follows it.

        Args:
          sample_batch_size: The number of transitions.
          n_step: The most steps in a return. A tensor or variable needs `max_n_step`, and is
            clipped to `[1, max_n_step]`.
          gamma: The discount of one step, from 0 to 1: a number, tensor or variable.
          max_n_step: The largest `n_step`. With it, changing `n_step` compiles nothing.
          reward: The name or path of the field to sum.
          fields: The names or paths of the fields to gather of both frames, or None for all.
        """
        core = self._core
        request = drawing.check_request(
            core, "sample_transitions", n_step, gamma, max_n_step, reward, fields
        )
        row_bytes = drawing.transition_bytes(core.options.fields, request)
        batch, info = drawing.draw(
            core, transitions.draw_transitions, {"request": request}, sample_batch_size, row_bytes
        )
        return drawing.nested(core.options.fields, batch, n_step), info

    def read_transitions(
        self,
        keys: TensorLike,
        n_step: TensorLike = 1,
        *,
        gamma: TensorLike,
        max_n_step: int | None = None,
        reward: FieldName = "reward",
        fields: Iterable[FieldName] | None = None,
    ) -> tuple[transitions.Transitions, tf.Tensor]:
        """Returns what `sample_transitions` would give for `keys`, and which are usable steps.

        The other rows are zeros.
        """
        core = self._core
        keys = checks.integers("keys", keys)
        request = drawing.check_request(
            core, "read_transitions", n_step, gamma, max_n_step, reward, fields
        )
        row_bytes = drawing.transition_bytes(core.options.fields, request)
        arguments = {"request": request, "index": core.index}
        with checks.result_fits("keys", checks.size_of(checks.vector(keys), 0), row_bytes):
            batch, usable = core.look_up(transitions.read_transitions, keys, arguments)
        return drawing.nested(core.options.fields, batch, n_step), usable

    def update_priorities(self, keys: TensorLike, errors: TensorLike) -> Effect:
        """Sets the priorities of `keys` to the absolute values of `errors`.

        Of duplicate keys the largest finite error wins. A key whose frame is gone, and an error
        that is not finite, change nothing and are counted in `stats`.
        """
        keys = checks.integers("keys", keys)
        errors = checks.one_for_each("errors", checks.reals("errors", errors), "keys", keys)
        sampler = {"index": self._core.index}
        done = self._core.placement.run_padded(
            Shard.update_priorities, sampler, keys=checks.vector(keys), errors=errors
        )
        return sessions.after(done)

    def priorities(self, keys: TensorLike) -> tf.Tensor:
        """Returns the stored absolute errors of `keys`, and 0 for a key whose frame is gone."""
        keys = checks.integers("keys", keys)
        return self._core.look_up(Shard.priorities, keys, {"index": self._core.index})

    def probabilities(self, keys: TensorLike) -> tf.Tensor:
        """Returns the chance that a row of a draw starts at each key, for the length last drawn.

        It is 0 for a frame that is gone, or that no draw starts on. All replicas must call it.
        """
        self._core.placement.require_one_shard("probabilities")
        keys = checks.integers("keys", keys)
        index = self._core.index

        def run(keys: tf.Tensor) -> tf.Tensor:
            arguments = {"keys": keys, "index": index}
            return self._core.placement.run_jointly(Shard.shares, arguments, drawing.among_shards)

        shares = self._core.placement.sizes.call_with_vectors(run, keys=checks.vector(keys))
        return checks.shaped_like(shares, keys)

    def keys(self, environment: TensorLike | None = None, *, drawable: bool = False) -> tf.Tensor:
        """Returns the int64 keys of an environment's frames, oldest first. Not under XLA.

        Args:
          environment: Its index. With None, the keys of all environments follow each other.
          drawable: Whether to give only those on which `windows` lets a draw start.
        """
        ring = self._core.ring("keys")
        count = self._core.options.batch_size
        chosen = tf.range(count)
        if environment is not None:
            index = checks.integers("environment", environment)
            if not index.shape.is_compatible_with([]):
                raise ValueError(f"environment must be one index, not of shape {index.shape}.")
            message = f"environment must be from 0 to {count - 1}."
            with checks.require((index >= 0) & (index < count), message):
                chosen = tf.cast(tf.identity(tf.reshape(index, [1])), tf.int32)
        lengths = tf.gather(ring.lengths, chosen)
        offsets = tf.range(tf.reduce_max(lengths), dtype=tf.int64)
        keys = ring.from_oldest(offsets, chosen).keys
        keys = keys[offsets < lengths[:, None]]
        if not drawable:
            return keys
        return keys[self._core.look_up(Shard.is_drawable, keys, {"index": self._core.index})]

    def can_sample(
        self, num_steps: int | None = None, *, min_frames: TensorLike | None = None
    ) -> tf.Tensor:
        """Returns whether a window of `num_steps` can be drawn, on any replica.

        With `min_frames`, all replicas together must also hold that many frames.
        """
        num_steps = drawing.check_num_steps(self._core.options, num_steps)
        arguments = {"num_steps": num_steps or 1, "index": self._core.index}
        return self._core.placement.run_jointly(
            Shard.can_sample, arguments, drawing.any_shard, least=_least(min_frames)
        )

    def set_alpha(self, alpha: TensorLike) -> Effect:
        """Changes `alpha` for all frames, in a pass over the stored priorities."""
        return self._set_exponent("alpha", Shard.set_alpha, alpha)

    def rerank(self) -> Effect:
        """Sorts the priorities, which makes the ranks of `prioritization="rank"` exact."""
        if self._core.options.prioritization != "rank":
            raise ValueError('rerank needs a buffer with prioritization="rank".')
        return self._core.change(Shard.refit, index=self._core.index)

    def stats(self) -> stats.ReplayStats:
        """Returns figures on the buffer's health, from a pass over the stored priorities."""
        return stats.merge(self._core.placement.run_each(stats.measure, index=self._core.index))

    def _exponents(self) -> Exponents:
        return self._core.placement.run_each(Shard.exponents, index=self._core.index)[0]

    def _set_exponent(self, name: str, program: Program, value: Any) -> Effect:
        if not tf.is_tensor(checks.static(value)):
            value = checks.non_negative(name, value)
        value = tf.reshape(tf.cast(value, tf.float32), [])
        valid = (value >= 0) & tf.math.is_finite(value)
        with checks.require(valid, f"{name} must be finite and at least 0."):
            return self._core.change(program, **{name: value}, index=self._core.index)


class NamedSampler(SamplerMethods):
    """One of `buffer.samplers`. It draws the buffer's frames, and returns the buffer's keys."""

    def __init__(self, buffer: SamplerMethods, index: int, options: Options, beta: Beta) -> None:
        self._buffer = buffer
        self._core = dataclasses.replace(core_of(buffer), index=index, options=options, beta=beta)


def core_of(sampler: SamplerMethods) -> Core:
    """Returns the parts behind a buffer or sampler. Other folders reach them only through this."""
    return sampler._core


def buffer_of(sampler: SamplerMethods) -> SamplerMethods:
    """Returns the buffer whose frames a sampler draws, which may be the sampler itself."""
    return sampler._buffer if isinstance(sampler, NamedSampler) else sampler


_cached_integers = functools.lru_cache(maxsize=16)(checks.integers)
"""Making a tensor would take a third of the time of `can_sample`."""


def _least(min_frames: TensorLike | None) -> Size:
    if min_frames is None or (type(min_frames) is int and tf.executing_eagerly()):
        return _cached_integers("min_frames", min_frames) if min_frames else 0
    return tf.reshape(checks.integers("min_frames", min_frames), [])


def _readable(value: tf.Tensor) -> float | tf.Tensor:
    """Returns an eager float32 by its shortest digits, so that 0.6 reads as it was written."""
    return float(str(value.numpy())) if tf.executing_eagerly() else value


def _refuse_session(name: str, cure: str) -> None:
    if sessions.in_use():
        raise RuntimeError(f"A Session would never run an assignment to {name}. {cure}")
