"""The methods that a buffer and each of its other samplers have: draws and priorities."""

import functools
from typing import Any

import tensorflow as tf

from tfper._buffer import drawing
from tfper._inputs import Beta, checks
from tfper._inputs.options import CHECKS, Options
from tfper._sampling.draws import SampleInfo
from tfper._shard import stats, transitions
from tfper._shard.shard import Shard
from tfper._writing import Ring
from tfper._xla import Program, internals, ops, sessions, without_autograph


@without_autograph
class SamplerMethods(drawing.Drawing):
    """Draws from a buffer's frames, with one set of priorities and one random stream."""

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
    def alpha(self) -> Any:
        """The exponent of the priorities: a float, or in a graph a tensor. See `set_alpha`."""
        return _readable(self._exponents()[0])

    @alpha.setter
    def alpha(self, value: Any) -> None:
        _refuse_session("alpha", "Run the result of set_alpha.")
        self.set_alpha(value)

    @property
    def beta(self) -> Any:
        """The exponent of the weights: a float, or in a graph a tensor.

        An assigned number replaces the constructor's `beta`, also in functions already traced.
        Checkpoints hold that number. Assign the constructor's schedule to follow it again.
        """
        assigned = self._exponents()[1]
        return _readable(tf.where(assigned < 0, self._beta.current(), assigned))

    @beta.setter
    def beta(self, value: Any) -> None:
        _refuse_session("beta", "Give the constructor a variable, and assign that.")
        if not (callable(value) or hasattr(value, "assign")):
            self._set_exponent("beta", Shard.set_beta, value)
        elif self._beta.follows(value):
            self._change(Shard.unset_beta, index=self._index)
        else:
            raise TypeError(
                "beta can only be assigned a number, or the constructor's own schedule, since "
                "functions already traced could not follow another. Give it to the constructor."
            )

    def sample(
        self, sample_batch_size: Any, num_steps: int | None = None, *, fields: Any = None
    ) -> tuple[Any, SampleInfo]:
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
        self._placement.require_one_shard("sample")
        spec, num_steps = self._options.fields, self._check_num_steps(num_steps)
        arguments = {"num_steps": num_steps, "fields": (chosen := spec.select(fields))}
        size = (num_steps or 1) * (spec.bytes_of(chosen) + 8) + 16
        values, info = self._draw(Shard.sample, arguments, sample_batch_size, size)
        return spec.unflatten(values), info

    def sample_transitions(
        self,
        sample_batch_size: Any,
        n_step: Any = 1,
        *,
        gamma: Any,
        max_n_step: int | None = None,
        reward: Any = "reward",
        fields: Any = None,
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
        given = n_step, gamma, max_n_step, reward, fields
        arguments, size = self._check_transitions("sample_transitions", *given)
        batch, info = self._draw(transitions.draw_transitions, arguments, sample_batch_size, size)
        return self._nested(batch, n_step), info

    def read_transitions(
        self,
        keys: Any,
        n_step: Any = 1,
        *,
        gamma: Any,
        max_n_step: int | None = None,
        reward: Any = "reward",
        fields: Any = None,
    ) -> tuple[transitions.Transitions, tf.Tensor]:
        """Returns what `sample_transitions` would give for `keys`, and which are usable steps.

        The other rows are zeros.
        """
        keys, given = checks.integers("keys", keys), (n_step, gamma, max_n_step, reward, fields)
        arguments, row_bytes = self._check_transitions("read_transitions", *given)
        arguments["index"] = self._index
        with checks.result_fits("keys", checks.size_of(checks.vector(keys), 0), row_bytes):
            batch, usable = self._look_up(transitions.read_transitions, arguments, keys)
        return self._nested(batch, n_step), usable

    def update_priorities(self, keys: Any, errors: Any) -> Any:
        """Sets the priorities of `keys` to the absolute values of `errors`.

        Of duplicate keys the largest finite error wins. A key whose frame is gone, and an error
        that is not finite, change nothing and are counted in `stats`.
        """
        keys = checks.integers("keys", keys)
        errors = checks.one_for_each("errors", checks.reals("errors", errors), "keys", keys)
        vectors, sampler = {"keys": checks.vector(keys), "errors": errors}, {"index": self._index}
        return sessions.after(
            self._placement.run_padded(Shard.update_priorities, sampler, **vectors)
        )

    def priorities(self, keys: Any) -> tf.Tensor:
        """Returns the stored absolute errors of `keys`, and 0 for a key whose frame is gone."""
        keys = checks.integers("keys", keys)
        return self._look_up(Shard.priorities, {"index": self._index}, keys)

    def probabilities(self, keys: Any) -> tf.Tensor:
        """Returns the chance that a row of a draw starts at each key, for the length last drawn.

        It is 0 for a frame that is gone, or that no draw starts on. All replicas must call it.
        """
        self._placement.require_one_shard("probabilities")
        keys, index = checks.integers("keys", keys), self._index

        def run(keys: tf.Tensor) -> tf.Tensor:
            arguments = {"keys": keys, "index": index}
            return self._placement.run_jointly(Shard.shares, arguments, drawing.among_shards)

        shares = self._placement.sizes.call_with_vectors(run, keys=checks.vector(keys))
        return checks.shaped_like(shares, keys)

    def keys(self, environment: Any = None, *, drawable: bool = False) -> tf.Tensor:
        """Returns the int64 keys of an environment's frames, oldest first. Not under XLA.

        Args:
          environment: Its index. With None, the keys of all environments follow each other.
          drawable: Whether to give only those on which `windows` lets a draw start.
        """
        ring, count = self._ring("keys"), self._options.batch_size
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
        keys = ring.from_oldest(offsets, chosen)[0][offsets < lengths[:, None]]
        if not drawable:
            return keys
        return keys[self._look_up(Shard.is_drawable, {"index": self._index}, keys)]

    def can_sample(self, num_steps: int | None = None, *, min_frames: Any = None) -> tf.Tensor:
        """Returns whether a window of `num_steps` can be drawn, on any replica.

        With `min_frames`, all replicas together must also hold that many frames.
        """
        num_steps, least = self._check_num_steps(num_steps), _least(min_frames)
        arguments = {"num_steps": num_steps or 1, "index": self._index}
        run = self._placement.run_jointly
        return run(Shard.can_sample, arguments, drawing.any_shard, least=least)

    def set_alpha(self, alpha: Any) -> Any:
        """Changes `alpha` for all frames, in a pass over the stored priorities."""
        return self._set_exponent("alpha", Shard.set_alpha, alpha)

    def rerank(self) -> Any:
        """Sorts the priorities, which makes the ranks of `prioritization="rank"` exact."""
        if self._options.prioritization != "rank":
            raise ValueError('rerank needs a buffer with prioritization="rank".')
        return self._change(Shard.refit, index=self._index)

    def stats(self) -> stats.ReplayStats:
        """Returns figures on the buffer's health, from a pass over the stored priorities."""
        return stats.merge(self._placement.run_each(stats.measure, index=self._index))

    def _ring(self, method: str) -> Ring:
        self._placement.require_one_shard(method)
        if internals.under_xla():
            raise RuntimeError(
                f"The shape of {method} depends on the content, so XLA cannot compile it. Call it "
                "outside jit_compile=True."
            )
        return self._placement.owner.ring(self._placement.run(Shard.counters))

    def _exponents(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self._placement.run_each(Shard.exponents, index=self._index)[0]

    def _set_exponent(self, name: str, program: Program, value: Any) -> Any:
        if not tf.is_tensor(checks.static(value)):
            value = checks.non_negative(name, value)
        value = tf.reshape(tf.cast(value, tf.float32), [])
        valid = (value >= 0) & tf.math.is_finite(value)
        with checks.require(valid, f"{name} must be finite and at least 0."):
            return self._change(program, **{name: value}, index=self._index)

    def _change(self, program: Program, **arguments: Any) -> Any:
        return sessions.after(self._placement.run_each(program, **arguments))

    def _look_up(self, program: Program, others: Any, keys: tf.Tensor, **alike: tf.Tensor) -> Any:
        """Runs a program on keys and tensors of one shape, and gives its results that shape."""
        vectors = {name: checks.vector(x) for name, x in {"keys": keys, **alike}.items()}
        results = self._placement.run_padded(program, others, **vectors)
        return ops.map_leaves(lambda result: checks.shaped_like(result, keys), results)


class NamedSampler(SamplerMethods):
    """One of `buffer.samplers`. It draws the buffer's frames, and returns the buffer's keys."""

    def __init__(self, buffer: SamplerMethods, index: int, options: Options, beta: Beta) -> None:
        self._buffer = buffer
        self._placement, self._sink = buffer._placement, buffer._sink
        self._index, self._options, self._beta = index, options, beta


def buffer_of(sampler: SamplerMethods) -> SamplerMethods:
    """Returns the buffer whose frames a sampler draws, which may be the sampler itself."""
    return sampler._buffer if isinstance(sampler, NamedSampler) else sampler


_cached_integers = functools.lru_cache(maxsize=16)(checks.integers)
"""Making a tensor would take a third of the time of `can_sample`."""


def _least(min_frames: Any) -> tf.Tensor | int:
    if min_frames is None or (type(min_frames) is int and tf.executing_eagerly()):
        return _cached_integers("min_frames", min_frames) if min_frames else 0
    return tf.reshape(checks.integers("min_frames", min_frames), [])


def _readable(value: tf.Tensor) -> float | tf.Tensor:
    """Returns an eager float32 by its shortest digits, so that 0.6 reads as it was written."""
    return float(str(value.numpy())) if tf.executing_eagerly() else value


def _refuse_session(name: str, cure: str) -> None:
    if sessions.in_use():
        raise RuntimeError(f"A Session would never run an assignment to {name}. {cure}")
