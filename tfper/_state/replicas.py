"""Runs a shard's programs on the replicas of a `tf.distribute` strategy.

It uses only what `TPUStrategy` has too: `ON_READ` variables that are read and assigned whole,
`strategy.run` inside a `tf.function`, and an `all_reduce` that sums 32-bit numbers.
"""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfper._state.placement import Owner, Placement
from tfper._types import Nest
from tfper._xla import Arguments, Program, StateVariable, Variables, ops


class Replicas(Placement[Owner]):
    """A shard on each replica. Inside `strategy.run` a call acts on one, and outside on all."""

    has_replicas = True

    def __init__(self, build: Callable[[Variables], Owner]) -> None:
        if not tf.distribute.has_strategy():
            raise ValueError("A buffer with a shard on each replica needs strategy.scope().")
        self._strategy = tf.distribute.get_strategy()
        self.num_shards = self._strategy.num_replicas_in_sync
        self._shards_here = len(self._strategy.extended.worker_devices)
        self._functions: dict[Any, Any] = {}
        super().__init__(build)

    @property
    def local_shards(self) -> int:
        return 1 if _inside_run() else self._shards_here

    def require_one_shard(self, method: str) -> None:
        if not _inside_run():
            raise RuntimeError(f"Each replica has a shard, so call {method} inside strategy.run.")

    def run(self, program: Program, **arguments: Nest) -> Nest:
        handles = [variable.handle for variable in self.variables.values()]
        return self._programs.call(program, handles, arguments)

    def run_each(
        self, program: Program, split: Arguments | list[Arguments] | None = None, **arguments: Nest
    ) -> list[Nest]:
        if _inside_run():
            return super().run_each(program, split, **arguments)
        return self._enter_replicas(self.run, program, split or {}, arguments)

    def run_jointly(
        self, first: Program, arguments: Arguments, second: Callable[..., Nest], **later: Nest
    ) -> Nest:
        if not _inside_run():  # The first replica answers for all.
            rest = {"arguments": arguments, "second": second, **later}
            return self._enter_replicas(self.run_jointly, first, {}, rest)[0]
        # A collective cannot stand inside a compiled function that the strategy calls.
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
        result, row = self.run(first, replica=replica, **arguments)
        return second(result, self._exchange(replica, row), **later)

    def parts(self, name: str) -> Sequence[tf.Variable]:
        return self._strategy.experimental_local_results(self.variables[name])

    def local_ids(self) -> list[int]:
        ids = self._strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(context.replica_id_in_sync_group)
        )
        return [int(tf.get_static_value(i)) for i in self._strategy.experimental_local_results(ids)]

    def collect(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self._shards_here == self.num_shards:
            return list(parts)
        # Collectives carry no unsigned types, so the bytes travel as int64.
        shape = parts[0].shape
        dtype = parts[0].dtype
        size = shape.num_elements()
        group = 8 // dtype.size

        def encode(part: tf.Tensor) -> tf.Tensor:
            padded = tf.pad(tf.reshape(part, [-1]), [[0, -size % group]])
            groups = tf.reshape(padded, [1, -1, group] if group > 1 else [1, -1])
            return tf.bitcast(groups, tf.int64)

        gathered = self._strategy.gather(self._distribute([encode(part) for part in parts]), axis=0)
        decoded = [tf.reshape(tf.bitcast(row, dtype), [-1]) for row in tf.unstack(gathered)]
        return [tf.reshape(part[:size], shape) for part in decoded]

    def _find_device(self) -> str:
        return self._strategy.extended.worker_devices[0]

    def _is_on_tpu(self) -> bool:
        return isinstance(self._strategy, tf.distribute.TPUStrategy) or super()._is_on_tpu()

    def _create(self, state: StateVariable) -> tf.Variable:
        """Returns an `ON_READ` variable, the one kind whose replicas may differ on every strategy.

        A strategy would copy the first replica's value to the others, and between workers it cannot
        send unsigned types. So each replica is filled on its own device, by a creator that runs
        after the strategy's. That takes a scope outside the strategy's, which only a new thread can
        open.
        """

        def fill_locally(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            return create(**{**arguments, "initial_value": lambda: self._fill(state)})

        def create() -> tf.Variable:
            on_read = tf.VariableSynchronization.ON_READ
            with tf.variable_creator_scope(fill_locally), self._strategy.scope():
                # A `TPUStrategy` makes the initial value too, on its first chip, so it is small.
                return tf.Variable(0, trainable=False, name=state.name, synchronization=on_read)

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(create).result()

    def _enter_replicas(
        self,
        method: Callable[..., Nest],
        program: Program,
        split: Arguments | list[Arguments],
        shared: Arguments,
    ) -> list[Nest]:
        """Returns each local replica's `method(program, **its part of split, **shared)`."""

        def on_replicas(split: Arguments | list[Arguments], shared: Arguments) -> Nest:
            def on_replica(own: Arguments) -> Nest:
                return method(program, **own, **shared)

            if isinstance(split, list):
                parts = tf.nest.map_structure(lambda *x: self._distribute(x), *split)
            else:
                count = self._shards_here
                parts = ops.map_leaves(lambda x: self._distribute(tf.split(x, count)), split)
            results = self._strategy.run(on_replica, [parts])
            return self._strategy.experimental_local_results(results)

        if program not in self._functions:
            self._functions[program] = tf.function(on_replicas, autograph=False)
        return list(self._functions[program](split, shared))

    def _exchange(self, replica: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        """Returns every replica's finite float32 `row`, stacked. All replicas must call it."""
        table = tf.where(tf.equal(tf.range(self.num_shards)[:, None], replica), row, 0.0)
        # A `MirroredStrategy` sums int32 without collective ops, which stay broken after an error.
        # Adding zeros to a float's bits leaves them as they are. Collectives refuse int32 on a GPU.
        mirrored = isinstance(self._strategy, tf.distribute.MirroredStrategy)
        table = tf.bitcast(table, tf.int32 if mirrored else tf.float32)
        table = tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, table)
        return tf.bitcast(table, tf.float32)

    def _distribute(self, parts: Sequence[tf.Tensor]) -> tf.distribute.DistributedValues:
        rest = iter(parts)
        return self._strategy.experimental_distribute_values_from_function(lambda _: next(rest))


def _inside_run() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
