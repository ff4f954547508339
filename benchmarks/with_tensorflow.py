"""The contenders that run in TensorFlow: tfper, a cumsum, and the uniform buffer."""

import collections
import functools
import os
import pathlib
import sys
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import tensorflow as tf
from tf_agents.replay_buffers import tf_uniform_replay_buffer

import tfper
from benchmarks import from_python, protocol, with_dqn, with_keys, with_networks, with_transitions
from benchmarks.cycle import cycle, errors_of
from benchmarks.frames import spec_of, step_of
from benchmarks.loops import Turn, compiled_loop
from benchmarks.protocol import Timer
from benchmarks.workload import ALPHA, ENVIRONMENTS, Case


@functools.cache
def full_buffer(frames: str, log_capacity: int, lockstep: bool = True) -> tfper.PrioritizedReplay:
    case = Case("fill", frames, log_capacity)
    buffer = tfper.PrioritizedReplay(
        spec_of(case), ENVIRONMENTS, case.capacity // ENVIRONMENTS, lockstep=lockstep
    )
    compiled_loop(lambda i, _: buffer.add_batch(step_of(case, i)))(
        case.capacity // ENVIRONMENTS + 1
    )
    return buffer


def ours(case: Case) -> Timer:
    lockstep = case.work != "uneven_cycle"
    buffer = full_buffer(case.frames, case.log_capacity, lockstep)
    drawn = batch, info = buffer.sample(case.batch, 2)
    errors = errors_of(batch["reward"][:, 0], 0)
    newest = tf.Variable(0, dtype=tf.int64)

    def one_cycle(i: tf.Tensor, _: Any = None) -> Any:
        order = None if lockstep else (tf.range(ENVIRONMENTS) + i) % ENVIRONMENTS
        return cycle(buffer, case, i, order)

    def moving_keys(i: tf.Tensor, step: int) -> tf.Tensor:
        return newest - ((info.keys + tf.cast(i, tf.int64) * step) & (case.capacity - 1))

    def loop_over_stored_keys(turn: Turn, carried: Any = ()) -> Timer:
        """Other cases add to this buffer, so `newest` is looked up before each timing starts."""
        timer = compiled_loop(turn, carried)

        def run(turns: int) -> float:
            newest.assign(buffer.keys(ENVIRONMENTS - 1)[-1])
            return timer(turns)

        return run

    def update(i: tf.Tensor, _: Any) -> Any:
        return buffer.update_priorities(moving_keys(i, 7919), errors_of(batch["reward"][:, 0], i))

    def gather(i: tf.Tensor, _: Any) -> Any:
        """Only reads windows, at scattered places."""
        return buffer.read(moving_keys(i, 7919 * 61)[:, None] + [0, ENVIRONMENTS])[0]

    call, turn = tf.function(one_cycle, jit_compile=True, autograph=False), tf.constant(0)
    empty = tf.function(lambda x: x, jit_compile=True)
    timers = {
        "cycle": lambda: compiled_loop(one_cycle, drawn),
        "uneven_cycle": lambda: compiled_loop(one_cycle, drawn),
        "add": lambda: compiled_loop(lambda i, _: buffer.add_batch(step_of(case, i))),
        "sample": lambda: compiled_loop(lambda *_: buffer.sample(case.batch, 2), drawn),
        "update": lambda: loop_over_stored_keys(update),
        "gather": lambda: loop_over_stored_keys(gather, batch),
        "call": lambda: protocol.repeat(lambda: call(turn)),
        "empty_call": lambda: protocol.repeat(lambda: empty(errors)),
        "eager_sample": lambda: protocol.repeat(lambda: buffer.sample(case.batch, 2)),
        "eager_can_sample": lambda: protocol.repeat(
            lambda: bool(buffer.can_sample(2, min_frames=9))
        ),
        "eager_update": lambda: protocol.repeat(
            lambda: buffer.update_priorities(info.keys, errors)
        ),
    }
    return timers[case.work]()


def bulk(case: Case) -> Timer:
    buffer, data = full_buffer(case.frames, case.log_capacity), case.data_set()
    sequences = {n: x.reshape(ENVIRONMENTS, -1, *x.shape[1:]) for n, x in data.items()}
    return protocol.repeat(lambda: buffer.add_sequence(sequences))


def search_sorted(sums: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """A bisection. Under XLA, `tf.searchsorted` compares each point with all sums."""

    def halve(step: tf.Tensor, low: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        passed = tf.gather(sums, low + step - 1) <= points
        return tf.bitwise.right_shift(step, 1), tf.where(passed, low + step, low)

    start = sums.shape[0] // 2, tf.zeros_like(points, tf.int32)
    return tf.while_loop(lambda step, _: step > 0, halve, start)[1]


def cumsum(case: Case) -> Timer:
    """No tree: each draw sums all priorities afresh. It checks no keys and computes no weights."""
    step = step_of(case)
    stored = {
        n: tf.Variable(tf.ones([case.capacity, *x.shape[1:]], x.dtype)) for n, x in step.items()
    }
    masses = tf.Variable(tf.ones([case.capacity]))

    def write(variable: tf.Variable, slots: tf.Tensor, values: tf.Tensor) -> None:
        variable.assign(tf.tensor_scatter_nd_update(variable, slots[:, None], values))

    def one_cycle(i: tf.Tensor, _: Any) -> Any:
        new = (i * ENVIRONMENTS + tf.range(ENVIRONMENTS)) % case.capacity
        for name, variable in stored.items():
            write(variable, new, step_of(case, i)[name])
        write(masses, new, tf.ones([ENVIRONMENTS]))
        sums = tf.cumsum(masses)
        slots = search_sorted(sums, tf.random.stateless_uniform([case.batch], [i, 0]) * sums[-1])
        windows = (slots[:, None] + [0, ENVIRONMENTS]) % case.capacity
        batch = {name: tf.gather(variable, windows) for name, variable in stored.items()}
        write(masses, slots, errors_of(batch["reward"][:, 0], i) ** ALPHA)
        return batch

    return compiled_loop(
        one_cycle, {n: tf.zeros([case.batch, 2, *x.shape[1:]], x.dtype) for n, x in step.items()}
    )


def uniform(case: Case) -> Timer:
    """Adds and draws in one `tf.function`, without priorities. It does not compile under XLA."""
    length, turn = case.capacity // ENVIRONMENTS, tf.constant(0)
    # On TensorFlow 2.15 this buffer fails on a dict, with a recent typing_extensions.
    frame: Any = collections.namedtuple("frame", spec_of(case))  # type: ignore[misc]
    spec = frame(**spec_of(case))
    buffer = tf_uniform_replay_buffer.TFUniformReplayBuffer(spec, ENVIRONMENTS, length)
    buffer._last_id.assign(length)  # Its tables are written at construction, so it is as if full.

    @tf.function(autograph=False)
    def call(turn: tf.Tensor) -> Any:
        buffer.add_batch(frame(**step_of(case, turn)))
        return buffer.get_next(case.batch, 2)

    return protocol.repeat(lambda: call(turn))


OTHERS = {
    **{build.__name__: build for build in (bulk, cumsum, uniform, *from_python.WORK)},
    **with_dqn.WORK,
    **with_networks.WORK,
    **with_transitions.WORK,
    **with_keys.WORK,
}

if __name__ == "__main__":
    protocol.serve(lambda case: OTHERS.get(case.work, ours)(case))
