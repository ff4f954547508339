"""Calls every public method on a GPU, and checks where its variables and results lie.

DRY_GPUS=2 python -m devices.dry_gpu -m devices.gpu_methods [NAME ...]

The stand-in driver returns no true values, so this finds errors of placement and of compilation.
"""

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import gymnasium as gym
import numpy as np
import tensorflow as tf

import tfper
from benchmarks.frames import EPISODE
from devices.programs import AWKWARD
from tfper._stages.devices import DeviceFunction

SPEC = {
    **EPISODE,
    **AWKWARD,
    "observation": tf.TensorSpec([32, 32, 2], tf.uint8),
    "reward": tf.TensorSpec([], tf.float64),
}


def zeros(*outer: int) -> dict[str, np.ndarray]:
    return {n: np.zeros([*outer, *s.shape], s.dtype.as_numpy_dtype) for n, s in SPEC.items()}


def require_gpu(values: Any, index: int = 0) -> None:
    """TensorFlow moves int32 tensors to the host, so those may lie anywhere."""
    for value in tf.nest.flatten(values):
        if value.dtype != tf.int32 and not value.device.endswith(f"GPU:{index}"):
            raise AssertionError(f"A {value.dtype.name} value lies on {value.device}.")


def save_and_restore(state: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = tf.train.Checkpoint(state=state)
        checkpoint.read(checkpoint.write(f"{folder}/saved")).assert_consumed()


def cycle(buffer: tfper.PrioritizedReplay, rows: list[int] | None = None) -> tfper.SampleInfo:
    buffer.add_batch(zeros(2), [1.0, 2.0], environments=rows)
    items, info = buffer.sample(4, 2)
    buffer.update_priorities(info.keys, info.weights)
    require_gpu((items, info, buffer._placement.variables))
    return info


def transitions() -> None:
    """With stacks and a second sampler. It calls every method that needs no other option."""
    buffer = tfper.TFPrioritizedReplayBuffer(
        SPEC, 2, 50, windows="transitions", frame_stack=2, samplers={"model": {}}
    )
    keys = cycle(buffer).keys
    buffer.add_sequence(zeros(2, 3))
    n_step = tf.Variable(2, dtype=tf.int64)
    require_gpu(buffer.sample_transitions(4, n_step, gamma=0.5, max_n_step=3))
    require_gpu(buffer.samplers["model"].sample(4, 2))
    buffer.update_frames(keys, {"reward": np.ones(4)})
    require_gpu((buffer.read(keys), buffer.priorities(keys), buffer.shift(keys, 1)))
    require_gpu((buffer.can_sample(), buffer.num_frames(), buffer.stats()))
    buffer.steps_left(keys, 3), buffer.keys(0), next(iter(buffer.as_dataset(4, 2)))
    buffer.end_episodes([0]), buffer.set_alpha(0.5), buffer.clear(), buffer.continue_episodes()
    save_and_restore(buffer)
    require_gpu(copy.deepcopy(buffer).variables())


def ranks() -> None:
    buffer = tfper.PrioritizedReplay(
        SPEC, 2, 50, prioritization="rank", normalize="buffer", new_priority="max_stored"
    )
    tf.function(lambda: buffer.sample(4, 2), autograph=False)()
    cycle(buffer), buffer.rerank()


def padded_and_uneven() -> None:
    """It also takes over the frames of a buffer on the host."""
    buffer = tfper.PrioritizedReplay(SPEC, 2, 50, windows="padded", lockstep=False)
    cycle(buffer, [1, 0]), buffer.end_episodes()
    with tf.device("CPU:0"):
        source = tfper.PrioritizedReplay(SPEC, 2, 50)
    source.add_batch(zeros(2))
    buffer.copy_from(source)


def sources() -> None:
    env = tfper.record(gym.make("CartPole-v1"), 50, chunk=4)
    env.reset(seed=0)
    for _ in range(5):
        env.step(0)
    arrays = {"observations": np.ones((5, 2)), "actions": np.ones(5), "rewards": np.ones(5)}
    loaded = tfper.from_d4rl(arrays | {"terminals": np.arange(5) == 4})
    require_gpu((env.replay.variables, loaded.variables))


def trees() -> None:
    tree, least = tfper.SumTree(5000, tf.float64), tfper.MinTree(9)
    tree.update([1], [2.0]), least.update([1], [2.0])
    tree.find([0.5]), tree.sample(4, (0, 1))
    require_gpu((tree.get([1]), tree.reduce(), least.reduce(1, 5)))
    save_and_restore(tree)


def replicas() -> None:
    # The stand-in has no NCCL.
    strategy = tf.distribute.MirroredStrategy(
        ["GPU:0", "GPU:1"], tf.distribute.ReductionToOneDevice()
    )
    with strategy.scope():
        buffer = tfper.PrioritizedReplay(SPEC, 1, 50, windows="transitions")
    buffer.add_batch(zeros(2))

    def learn() -> None:
        _, info = buffer.sample_transitions(4, 3, gamma=0.5)
        buffer.update_priorities(info.keys, info.weights)

    tf.function(lambda: strategy.run(learn), autograph=False)()
    buffer.can_sample()
    save_and_restore(buffer)
    for index in range(2):
        require_gpu([variable.values[index] for variable in buffer.variables], index)


def too_large() -> None:
    try:
        tfper.PrioritizedReplay({"observation": tf.TensorSpec([84, 84, 4], tf.uint8)}, 8, 2**19)
    except tf.errors.ResourceExhaustedError as error:
        if "118,6" not in error.message or "CPU:0" not in error.message:
            raise
    else:
        raise AssertionError("A buffer of over 100 GB was built on a card of 80.")


def int32_variable() -> None:
    counter = tf.Variable(0)
    try:
        DeviceFunction(lambda: [counter.read_value()], [], tf.Variable(0.0).device, xla=True)
    except TypeError as error:
        if "int64" not in str(error):
            raise
    else:
        raise AssertionError("TensorFlow can now put an int32 variable on a GPU.")


CHECKS: list[Callable[[], None]] = [
    *(transitions, ranks, padded_and_uneven, sources, trees, replicas, too_large, int32_variable)
]

if __name__ == "__main__":
    for check in CHECKS:
        if check.__name__ in sys.argv[1:] or not sys.argv[1:]:
            check()
            print(f"ok   {check.__name__}", flush=True)
