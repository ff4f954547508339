"""`TFPrioritizedReplayBuffer`: `PrioritizedReplay` behind TF-Agents' `ReplayBuffer` interface."""

import contextlib
from typing import Any, Unpack

import gin
import tensorflow as tf
from tf_agents.replay_buffers import replay_buffer, table, tf_uniform_replay_buffer
from tf_agents.specs import tensor_spec

from tfper._adding import copying
from tfper._agents import private
from tfper._buffer.replay import PrioritizedReplay
from tfper._inputs import checks, packing
from tfper._inputs.fields import Fields, refuse_spaces
from tfper._inputs.keywords import BufferOptions
from tfper._sampling.draws import SampleInfo
from tfper._shard.blocks import Block
from tfper._types import Nest, Size, TensorLike

_UNIFORM = tf_uniform_replay_buffer.TFUniformReplayBuffer


@gin.configurable
class TFPrioritizedReplayBuffer(PrioritizedReplay, replay_buffer.ReplayBuffer):
    """A prioritized stand-in for `TFUniformReplayBuffer`."""

    def __init__(
        self,
        data_spec: Nest,
        batch_size: int,
        max_length: int = 1000,
        scope: str = "TFPrioritizedReplayBuffer",
        device: str | None = None,
        table_fn: type[table.Table] = table.Table,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
        stateful_dataset: bool = False,
        **options: Unpack[BufferOptions],
    ) -> None:
        """Takes `TFUniformReplayBuffer`'s arguments, then the options of `PrioritizedReplay`.

        `device` defaults to the current device, `data_spec` may hold `ArraySpec`s, and `table_fn`
        must keep its default.
        """
        if table_fn is not table.Table:
            raise ValueError("table_fn is not supported: tfper lays out its own tables. Omit it.")
        refuse_spaces(data_spec)
        data_spec = tensor_spec.from_spec(data_spec)
        with tf.device(device) if device else contextlib.nullcontext(), tf.name_scope(scope):
            PrioritizedReplay.__init__(self, data_spec, batch_size, max_length, **options)
        capacity = tf.constant(self._options.capacity, tf.int64)
        replay_buffer.ReplayBuffer.__init__(self, data_spec, capacity, stateful_dataset)
        self.scope = scope
        sharded = tf.distribute.has_strategy()
        self.device = device or (None if sharded else self.variables()[0].device)
        self._drop_remainder = dataset_drop_remainder
        self._window_shift = dataset_window_shift

    data_spec = replay_buffer.ReplayBuffer.data_spec
    capacity = replay_buffer.ReplayBuffer.capacity
    table_fn = table.Table

    def variables(self) -> list[tf.Variable]:  # type: ignore[override]
        """Returns those that hold the buffer. It is a method, as in the uniform buffer."""
        return list(super().variables)

    def as_dataset(
        self,
        sample_batch_size: TensorLike | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
        *,
        sequence_preprocess_fn: None = None,
    ) -> tf.data.Dataset:
        """Returns endless draws of `(items, info)`, or one pass over the frames, oldest first.

        In the single pass, `info.probabilities` and `info.weights` are 1, and an element is left
        out if one of its frames is overwritten before its turn.
        """
        self._check_dataset()
        if sequence_preprocess_fn is not None:
            raise NotImplementedError("sequence_preprocess_fn is not supported. Map the dataset.")
        if single_deterministic_pass:
            return self._single_pass(sample_batch_size, num_steps, num_parallel_calls)
        return self._dataset(sample_batch_size, num_steps, num_parallel_calls)

    def _frames_to_copy(self, source: object) -> copying.StoredFrames:
        if not isinstance(source, _UNIFORM):
            return super()._frames_to_copy(source)
        # Its public methods would read all frames at once.
        count, length, last_id, read_rows = private.uniform_contents(source)
        adds = last_id + 1
        oldest = tf.maximum(adds - length, 0)
        rows = tf.range(count, dtype=tf.int64)[:, None]

        def read_block(start: Size, steps: int) -> Block:
            ids = oldest + tf.cast(start + tf.range(steps), tf.int64)
            values = tf.nest.flatten(read_rows(rows * length + ids % length))
            with tf.control_dependencies(values):
                intact = last_id - length < ids[0]
            with checks.require(intact, copying.OVERWRITTEN):
                inputs = packing.unpacked(list(map(tf.identity, values)))
            return Block(inputs, priorities={})

        lengths = tf.fill([count], tf.cast(adds - oldest, tf.int32))
        return copying.StoredFrames(Fields(source.data_spec), count, lengths, read_block)

    def _get_next(
        self,
        sample_batch_size: TensorLike | None = None,
        num_steps: int | None = None,
        time_stacked: bool = True,
    ) -> tuple[Nest, SampleInfo]:
        items, info = self.sample(sample_batch_size, num_steps)
        if time_stacked or info.ids.shape.rank == info.keys.shape.rank:
            return items, info
        axis = 0 if sample_batch_size is None else 1
        fields = [tf.unstack(field, axis=axis) for field in tf.nest.flatten(items)]
        steps = tuple(tf.nest.pack_sequence_as(items, step) for step in zip(*fields, strict=True))
        return steps, info._replace(ids=tuple(tf.unstack(info.ids, axis=axis)))

    def _gather_all(self) -> Nest:
        return self._all_frames("gather_all")

    def _single_pass(
        self,
        sample_batch_size: TensorLike | None,
        num_steps: int | None,
        num_parallel_calls: int | None,
    ) -> tf.data.Dataset:
        self._refuse_dropping_all("sample_batch_size", sample_batch_size, "batch_size")
        self._refuse_dropping_all("num_steps", num_steps, "max_length")
        batched = sample_batch_size is not None

        def walk_environments(_: tf.Tensor) -> tf.data.Dataset:
            keys, ids = self._keys_and_ids("The deterministic pass")
            with checks.require(tf.size(keys) > 0, "The buffer is empty. Add frames first."):
                rows = tf.data.Dataset.from_tensor_slices(tf.stack([keys, ids], -1))
            return rows.batch(sample_batch_size, self._drop_remainder) if batched else rows

        def walk_frames(rows: tf.Tensor) -> tf.data.Dataset:
            swap_time = (lambda x: tf.transpose(x, [1, 0, 2])) if batched else tf.identity
            frames = tf.data.Dataset.from_tensor_slices(swap_time(rows))
            if num_steps is None:
                return frames
            windows = frames.window(num_steps, self._window_shift)
            drops = self._drop_remainder
            return windows.flat_map(lambda x: x.batch(num_steps, batched or drops)).map(swap_time)

        def read(frames: tf.Tensor) -> tuple[tuple[Any, SampleInfo], tf.Tensor]:
            keys, ids = tf.unstack(frames, axis=-1)
            first_keys = keys if num_steps is None else keys[..., 0]
            ones = tf.ones_like(first_keys, tf.float32)
            items, live = self.read(keys)
            return (items, SampleInfo(ids, ones, ones, first_keys)), tf.reduce_all(live)

        # Starting from `range` has each new iterator look at the buffer afresh.
        dataset = tf.data.Dataset.range(1).flat_map(walk_environments).flat_map(walk_frames)
        dataset = dataset.map(read, num_parallel_calls)
        return dataset.filter(lambda _, live: live).map(lambda element, _: element)

    def _refuse_dropping_all(self, name: str, value: TensorLike | None, limit_name: str) -> None:
        value = checks.static(value)
        limit = getattr(self, limit_name)
        if self._drop_remainder and isinstance(value, int) and value > limit:
            raise ValueError(
                f"{name} ({value}) is above {limit_name} ({limit}), so with dataset_drop_remainder "
                "ALL data will be dropped. Lower it."
            )

    def _explain_foreign_part(self, name: str) -> str:
        if name != private.UNIFORM_TABLE:
            return super()._explain_foreign_part(name)
        return (
            "The checkpoint holds a TFUniformReplayBuffer, which has no priorities. Restore it "
            "into one of those, and pass that to copy_from."
        )
