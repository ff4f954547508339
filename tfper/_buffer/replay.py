"""`PrioritizedReplay`: checks each call, and runs it on the right shards."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfper._adding import copying
from tfper._adding.adder import Adder
from tfper._buffer import description
from tfper._buffer.core import Core
from tfper._buffer.methods import NamedSampler, SamplerMethods, core_of
from tfper._checkpoints.contents import BufferContents
from tfper._inputs import Beta, Fields, FrameStack, checks
from tfper._inputs.keywords import BetaLike, SamplerOptions
from tfper._inputs.options import CHECKS, SAMPLER_OPTIONS, Options
from tfper._sending.receiver import Receiver
from tfper._shard import keys as key_programs
from tfper._shard.shard import Shard
from tfper._state import checkpoint
from tfper._state.placement import Placement
from tfper._state.replicas import Replicas
from tfper._types import Effect, FieldName, Nest, TensorLike
from tfper._writing import KeysAndIds, Ring
from tfper._xla import sessions, sizes, without_autograph

if TYPE_CHECKING:
    from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer


@without_autograph
class PrioritizedReplay(SamplerMethods, checkpoint.Checkpointed):
    """A prioritized replay buffer whose operations run as XLA programs.

    It holds the latest `max_length` frames of each of `batch_size` environments. A draw returns
    windows of consecutive frames, each with a probability that grows with its first frame's
    priority. Built inside `strategy.scope()`, it is one such shard for each replica.

    `len(buffer)` counts its frames, and `print(buffer)` shows its fill, memory and options.
    `data_spec`, `batch_size`, `max_length` and `capacity` can be read, but not assigned.
    """

    _BUILT = (*checkpoint.Checkpointed._BUILT, "_core")

    def __init__(
        self,
        data_spec: Nest,
        batch_size: int,
        max_length: int = 1000,
        *,
        alpha: float = 0.6,
        beta: BetaLike = 1.0,
        epsilon: float = 1e-6,
        seed: int | None = None,
        windows: str | None = None,
        normalize: str = "batch",
        new_priority: str = "max_seen",
        stratified: bool = True,
        prioritization: str = "proportional",
        rerank_period: int | None = None,
        min_priority: float = 1.0,
        period: int = 1,
        frame_stack: int | FrameStack | None = None,
        autoreset: str | enum.Enum | None = None,
        num_steps: int | None = None,
        lockstep: bool = True,
        final_observations: bool | Sequence[str] = False,
        samplers: Mapping[str, SamplerOptions] | None = None,
    ) -> None:
        """Allocates the buffer on the current device.

        Args:
          data_spec: A nest of `tf.TensorSpec`s that describes one frame.
          batch_size: The number of environments.
          max_length: The number of frames kept for each environment.
          alpha: The exponent of the priorities. With 0, draws are uniform.
          beta: The exponent of the weights: a number, a variable, or a callable that returns one.
            With 1, the weights remove the whole bias of the draws.
          epsilon: Under "proportional", it is added to each priority, so that a window with no
            error can still be drawn.
          seed: Fixes the draws. With None they follow `tf.random.set_seed`.
          windows: What is drawn. "transitions" draws every step that can be learnt from, for
            `sample_transitions`. "in_episode" draws the windows that lie within one episode.
            "n_step" also lets a window run past a terminal. "padded" fills what lies past an
            episode's end with zeros. "any" ignores episodes. None means "n_step" with `autoreset`
            or the fields of a `Trajectory`, and otherwise "any".
          normalize: Weights are divided by the largest in the "batch" or in the whole "buffer".
          new_priority: New frames get the largest priority yet seen, at first 1 ("max_seen"), or
            the largest now stored ("max_stored"). That leaves out frames which start no window, and
            defaults that no update could reach yet.
          stratified: Whether each row of a batch comes from its own equal part of the mass.
          prioritization: "proportional", "rank" or "lap" (loss-adjusted, with weights of 1).
          rerank_period: For "rank", the number of calls of `update_priorities` between sorts. None
            means one for every 256 frames of capacity.
          min_priority: For "lap", the priority below which all are equal.
          period: Only every `period`-th frame of an environment starts a window. Under "padded",
            it counts from the episode's start.
          frame_stack: A `FrameStack`, or only its size. Each image is then stored once.
          autoreset: Reads episodes from the fields `terminated` and `truncated`. The frame after an
            end is a reset step ("next_step") or starts the next episode ("same_step"). Gymnasium's
            `AutoresetMode` is taken too.
          num_steps: Fixes the window length. It becomes the default, and any other is refused.
          lockstep: If false, each environment has its own write position, and adds may name some.
          final_observations: Under "same_step", whether adds bring each episode's last observation,
            which is then stored as a boundary frame. It implies `lockstep=False`. A list names
            all fields that come with an observation, and adds then bring a dict of those.
          samplers: Maps names to the options of more samplers over the same frames. Each takes the
            options that bear on drawing, with their usual defaults.
        """
        arguments = dict(locals())
        tf.Module.__init__(self)
        options = Options(Fields(data_spec), **{name: arguments[name] for name in CHECKS})
        settings = _sampler_settings(samplers)
        self._beta = Beta(beta)
        self._other_betas = tuple(Beta(own.pop("beta")) for own in settings.values())
        options.samplers = tuple((n, options.for_sampler(n, own)) for n, own in settings.items())
        self._options = options
        self._allocate(Replicas if tf.distribute.has_strategy() else Placement)

    def _build(self, placement: type[Placement]) -> BufferContents:
        self._placement = placement(lambda variables: Shard(variables, self._options))
        adder = Adder(self._placement)
        sink = Receiver(self._placement, adder)
        self._core = Core(self._placement, adder, sink, self._options, self._beta)
        return BufferContents(self._placement, sink)

    @property
    def _sink(self) -> Receiver:
        return self._core.sink

    def __repr__(self) -> str:
        if "_placement" not in vars(self):  # Gin prints an object whose constructor has raised.
            return object.__repr__(self)
        now = None
        if tf.executing_eagerly():
            now = description.Current(len(self), self.alpha, self.beta)
        return description.describe(type(self).__name__, self._placement, _DEFAULTS, now)

    def __len__(self) -> int:
        if not tf.executing_eagerly():
            raise TypeError("len(buffer) needs eager mode. In a graph, call buffer.num_frames().")
        return int(self.num_frames())

    def __bool__(self) -> bool:
        """An empty buffer is true too."""
        return True

    @property
    def data_spec(self) -> Nest:
        return self._options.fields.spec()

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def max_length(self) -> int:
        return self._options.max_length

    @property
    def capacity(self) -> int:
        return self._options.capacity

    @property
    def samplers(self) -> Mapping[str, NamedSampler]:
        """The other samplers by name, each with its own priorities, tree and random stream."""
        samplers = {}
        for index, (name, options) in enumerate(self._options.samplers, 1):
            samplers[name] = NamedSampler(self, index, options, self._other_betas[index - 1])
        return samplers

    @property
    def variables(self) -> tuple[tf.Variable, ...]:
        """Those that hold the buffer. Their number and layout may change."""
        return tuple(self._placement.variables.values())

    def add(
        self, frame: Nest, priority: TensorLike | None = None, final_observation: Nest = None
    ) -> Effect:
        """Like `add_batch` for a buffer of one environment, without the batch axis."""
        count = self._core.adder.environments.count
        if count != 1:
            raise ValueError(f"add needs a buffer of one environment, not {count}. Use add_batch.")
        more = {}
        if final_observation is not None:
            more["final_observations"] = self._core.adder.finals.with_batch_axis(final_observation)
        priorities = None if priority is None else checks.reals("priority", priority)[None]
        return self.add_batch(self._options.fields.with_batch_axis(frame), priorities, **more)

    def add_batch(
        self,
        items: Nest,
        priorities: TensorLike | None = None,
        *,
        environments: TensorLike | None = None,
        final_observations: Nest = None,
    ) -> Effect:
        """Adds one frame for each environment, over its oldest one once it is full.

        Outside `strategy.run`, a sharded buffer has `batch_size` environments per local replica.

        Args:
          items: A nest like `data_spec`, with a leading axis of environments.
          priorities: An error for each frame. Without them, or for one that is not finite, the
            frame gets the priority that `new_priority` selects.
          environments: With `lockstep=False`, the environment of each row, or -1 to skip it. A
            duplicate or an index out of range raises; under XLA that row is skipped.
          final_observations: With that option, a nest like the field `observation`, or Gymnasium's
            `info["final_obs"]`. It is read only where a step ends its episode. In eager mode it may
            be left out if none does.

        Returns:
          `()`, which every TF-Agents driver accepts from an observer. In a graph for a
          `tf.compat.v1.Session` it is a tensor to run, as for all methods that change the buffer.
        """
        return self._core.adder.add_step(items, priorities, environments, final_observations)

    def add_sequence(
        self,
        items: Nest,
        priorities: TensorLike | None = None,
        *,
        environments: TensorLike | None = None,
        final_observations: Nest = None,
    ) -> Effect:
        """Adds `[environments, steps, ...]` items, as that many calls of `add_batch` would.

        The one difference: every frame without a priority gets the default as it stood before the
        call. `priorities` and `final_observations` have both leading axes too.
        """
        return self._core.adder.add_sequence(items, priorities, environments, final_observations)

    def as_dataset(
        self, sample_batch_size: TensorLike | None, num_steps: int | None = None
    ) -> tf.data.Dataset:
        """Returns an endless dataset of `sample`'s results.

        A batch is drawn when it is asked for, so it follows the priorities of that moment.
        """
        self._check_dataset()
        return self._dataset(sample_batch_size, num_steps, None)

    def copy_from(
        self,
        source: "PrioritizedReplay | TFUniformReplayBuffer",
        *,
        environments: TensorLike | None = None,
    ) -> Effect:
        """Adds another buffer's frames with their priorities, oldest first, in bounded memory.

        The specs must agree. `max_length`, the device and the options may differ. So may
        `batch_size` with `lockstep=False`, if `environments` says where each of the source's goes.
        If the source overwrites frames that are still to be copied, this raises, and what has been
        copied stays.
        """
        self._placement.require_one_shard("copy_from")
        source_sink = core_of(source).sink if isinstance(source, PrioritizedReplay) else None
        if tf.executing_eagerly():
            if source_sink:
                source_sink.flush()
            self._sink.flush()
        done = copying.copy(
            self._frames_to_copy(source), self._core.adder, self._options, environments
        )
        if source_sink:
            self._sink.step_fields.update(source_sink.step_fields)
            self._sink.declare(was_float64=source_sink.was_float64)
        return done

    def end_episodes(self, environments: TensorLike | None = None) -> Effect:
        """Says that the next frames do not follow from the last, as after a reset by hand.

        In eager mode, it first adds the steps that wait in a `PyObserver` or `record`.

        Args:
          environments: The indices of those whose stream breaks, or None for all. -1 is skipped.
        """
        if not self._options.follows_episodes:
            raise ValueError(
                'end_episodes needs an episode rule, but this buffer has windows="any". Give it '
                "the fields of a Trajectory or the option autoreset, and another value of windows."
            )
        if not tf.executing_eagerly():
            return self._core.adder.end_episodes(environments)
        with self._core.adder.environments.as_mask(environments) as chosen:
            self._sink.end_episodes(np.flatnonzero(chosen).tolist())
        return ()

    def continue_episodes(self) -> Effect:
        """Says that the environments go on from the newest frames, as when both were restored.

        Without this call, the frames that you add after a restore, a `clear` or a `copy_from` come
        after a break. `Trajectory`s mark their episodes' starts, and get a break only after a copy.
        """
        return self._core.change(Shard.continue_episodes)

    def read(
        self, keys: TensorLike, *, fields: Iterable[FieldName] | None = None
    ) -> tuple[Nest, tf.Tensor]:
        """Returns the frames of `keys`, and which are still stored. The others are zeros.

        `fields` lists the names or paths of the fields to gather. The other fields are None.
        """
        keys = checks.integers("keys", keys)
        chosen = self._options.fields.select(fields)
        count = checks.size_of(checks.vector(keys), 0)
        with checks.result_fits("keys", count, self._options.fields.bytes_of(chosen)):
            values, live = self._core.look_up(Shard.read, keys, {"fields": chosen})
        return self._options.fields.unflatten(values), live

    def shift(self, keys: TensorLike, steps: TensorLike) -> tf.Tensor:
        """Returns the keys `steps` frames on in the same unbroken episode, or -1 if there is none.

        `steps` broadcasts against `keys`, and may be negative. A boundary frame belongs to its
        episode. Without an episode rule, all frames of an environment are one episode.
        """
        self._options.refuse_unread_episodes()
        keys, steps = checks.broadcast(keys, "steps", steps)
        return self._core.look_up(key_programs.shift, keys, steps=steps)

    def steps_left(self, keys: TensorLike, limit: TensorLike) -> tf.Tensor:
        """Returns how many frames of its episode are stored after each key, at most `limit`.

        The result is int32, and 0 for a key whose frame is gone.
        """
        self._options.refuse_unread_episodes()
        known = checks.static(limit)
        if isinstance(known, int) and known < 0:
            raise ValueError(f"limit must be at least 0, not {known}.")
        keys, limit = checks.broadcast(keys, "limit", limit)
        return self._core.look_up(key_programs.steps_left, keys, limit=limit)

    def update_frames(self, keys: TensorLike, values: Mapping[Any, Nest]) -> Effect:
        """Overwrites fields of stored frames, in place and atomically.

        Args:
          keys: The frames. Of duplicates the last wins. A key whose frame is gone is skipped, and
            counted as stale in `stats`.
          values: Maps names or paths of fields to their new values, `[*keys.shape, ...]`. The
            fields that tell of episodes, and a stacked one, are refused.
        """
        keys = checks.integers("keys", keys)
        values = _check_updates(self._options, values, keys)
        if not values or keys.shape.num_elements() == 0:
            return sessions.after([])
        keys = checks.vector(keys)
        done = self._placement.run_padded(key_programs.update_frames, keys=keys, values=values)
        return sessions.after(done)

    def num_frames(self) -> tf.Tensor:
        """Returns the number of stored frames, as int64."""
        return tf.add_n(self._placement.run_each(Shard.num_frames))

    def clear(self) -> Effect:
        """Forgets all frames and their priorities. Their keys stay dead."""
        if not tf.executing_eagerly():
            self._sink.watch_for_clears()
            return self._core.change(Shard.clear)
        with self._sink.clearing():
            return self._core.change(Shard.clear)

    # The subclass for TF-Agents calls or overrides the next five methods.

    def _dataset(
        self, size: TensorLike | None, num_steps: int | None, parallel: int | None
    ) -> tf.data.Dataset:
        options = tf.data.Options()  # A prefetched batch would be drawn with old priorities.
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
        turns = tf.data.Dataset.counter()
        return turns.map(lambda _: self.sample(size, num_steps), parallel).with_options(options)

    def _check_dataset(self) -> None:
        if self._placement.has_replicas:
            raise RuntimeError("as_dataset would read one shard. Call sample inside strategy.run.")
        if self._options.fields.has_lists():
            raise ValueError("data_spec contains lists, which a dataset cannot hold. Use tuples.")

    def _keys_and_ids(self, method: str) -> KeysAndIds:
        """Returns the keys and ids of all frames, as `[environments, frames]`, oldest first."""
        ring = self._core.ring(method)
        return ring.from_oldest(tf.range(self._even_length(ring, method)))

    def _all_frames(self, method: str) -> Nest:
        """Returns all frames as they are at one moment, shaped `[environments, frames, ...]`."""
        length = self._even_length(self._core.ring(method), method)
        padded = sizes.power_of_two(tf.cast(length, tf.int32))
        offsets = tf.range(tf.minimum(padded, self._options.max_length), dtype=tf.int64)
        values, length = self._placement.run(Shard.all_frames, offsets=offsets)
        return self._options.fields.unflatten([value[:, :length] for value in values])

    def _frames_to_copy(self, source: object) -> copying.StoredFrames:
        """Returns the frames of a source of `copy_from`."""
        if not isinstance(source, PrioritizedReplay):
            raise TypeError(f"source must be a PrioritizedReplay, not {type(source).__name__}.")
        placement = core_of(source).placement
        if placement is self._placement:
            raise ValueError("source is this buffer itself. Copy into another one.")
        placement.require_one_shard("copy_from")
        return copying.frames_of(placement, self._options)

    def _even_length(self, ring: Ring, method: str) -> tf.Tensor:
        message = f"{method} needs environments of equal length. Read each with keys and read."
        with checks.require(tf.reduce_all(tf.equal(ring.lengths, ring.longest)), message):
            return tf.identity(ring.longest)


_DEFAULTS = dict(PrioritizedReplay.__init__.__kwdefaults__ or {})
"""The default of each option."""


def _sampler_settings(samplers: Mapping[str, SamplerOptions] | None) -> dict[str, dict[str, Any]]:
    """Returns all options of each sampler, with the usual defaults filled in, sorted by name."""
    samplers = {} if samplers is None else samplers
    if not isinstance(samplers, Mapping) or not all(
        isinstance(name, str) and isinstance(own, Mapping) for name, own in samplers.items()
    ):
        raise TypeError('samplers must map names to options, as in {"model": {"alpha": 0}}.')
    defaults = {name: _DEFAULTS[name] for name in SAMPLER_OPTIONS}
    for name, own in samplers.items():
        for option in own:
            checks.choice(f"Each option of samplers[{name!r}]", option, SAMPLER_OPTIONS)
    return {name: {**defaults, **samplers[name]} for name in sorted(samplers)}


def _check_updates(
    options: Options, updates: Mapping[Any, Nest], keys: tf.Tensor
) -> dict[int, tf.Tensor]:
    """Returns the new values of `update_frames` by field, each with one leading axis."""
    if not hasattr(updates, "items"):
        raise TypeError("values must map names or paths of fields to their new values.")
    if keys.shape.rank is None:
        raise ValueError("keys must have a known rank. Set it with tf.ensure_shape.")
    refused = {}
    if options.follows_episodes:
        refused = {(name,): "tells of episodes" for name in options.episode_fields}
    if options.frame_stack:
        refused[options.frame_stack.field] = "shares its images with other frames"
    values: dict[int, tf.Tensor] = {}
    for name, nest in updates.items():
        part, indices = options.fields.part(name, f"values[{name!r}]")
        for path in (options.fields.paths[index] for index in indices):
            if path in refused:
                raise ValueError(
                    f"The field {'/'.join(map(str, path))} {refused[path]}, and cannot be updated. "
                    "Leave it out of values."
                )
        tensors = part.packer.to_tensors(part.check(nest, keys.shape.as_list()))
        count = tf.size(keys) if keys.shape.num_elements() is None else keys.shape.num_elements()
        for index, tensor, spec in zip(indices, tensors, part.specs, strict=True):
            values[index] = tf.reshape(tensor, [count, *spec.shape])
    return dict(sorted(values.items()))
