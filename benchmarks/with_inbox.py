"""tfper's side of `actors`: an `Inbox`, and the processes that write to it."""

import time
from typing import Any

import numpy as np
import tensorflow as tf

import tfper
from benchmarks import actors, protocol
from benchmarks.actors import ACTORS, BATCH, CAPACITY, CHUNK, MIN_FRAMES, RATIO, SPAWN, VECTORS
from benchmarks.workload import Case


def new_buffer(frames: dict[str, np.ndarray], length: int, **options: Any) -> Any:
    spec = {name: tf.TensorSpec(x.shape[1:], x.dtype) for name, x in frames.items()}
    options |= {"autoreset": "next_step", "windows": "transitions", "lockstep": False}
    return tfper.PrioritizedReplay(spec, ACTORS, length, **options)


def write(writer: Any, by_step: bool) -> None:
    observer = tfper.PyObserver(writer, chunk=CHUNK)
    steps = [{name: x[None, t] for name, x in VECTORS.items()} for t in range(CHUNK)]
    while True:
        if by_step:
            for step in steps:
                observer(step)
        else:
            writer.add_sequence({name: x[None] for name, x in VECTORS.items()})


def vectors(by_step: bool) -> protocol.Timer:
    buffer = new_buffer(VECTORS, CAPACITY // ACTORS)
    inbox = tfper.Inbox(buffer, SPAWN.Queue(8), RATIO, MIN_FRAMES)
    for index in range(ACTORS):
        SPAWN.Process(target=write, args=(inbox.writer([index]), by_step), daemon=True).start()

    @tf.function(jit_compile=True)
    def draw_and_update() -> None:
        batch, info = buffer.sample_transitions(BATCH, gamma=0.99)
        seen = batch.frame["observation"] + batch.next_frame["observation"]
        buffer.update_priorities(info.keys, batch.returns + tf.reduce_sum(seen, 1))

    def turn() -> None:
        inbox.wait(BATCH, timeout=120)
        draw_and_update()

    return actors.learner(turn)


def atari() -> protocol.Timer:
    """Times what the learner spends on a chunk of 4x84x84 stacks, with the unpickling."""
    images = np.random.default_rng(0).integers(0, 256, (CHUNK, 84, 84), np.uint8)
    frames = actors.rollout(images[(np.arange(CHUNK)[:, None] + np.arange(4)) % CHUNK])
    buffer = new_buffer(frames, 2**12, frame_stack=tfper.FrameStack(4, axis=0))
    inbox = tfper.Inbox(buffer, SPAWN.Queue(8), 1)
    writer = inbox.writer([0])

    def seconds() -> float:
        writer.add_sequence({name: x[None] for name, x in frames.items()})
        start = time.perf_counter()
        inbox.wait(CHUNK, timeout=120)
        return time.perf_counter() - start

    return lambda turns: sum(seconds() for _ in range(turns))


def build(case: Case) -> protocol.Timer:
    return atari() if case.work == "atari" else vectors(by_step=case.work == "PyObserver")


if __name__ == "__main__":
    protocol.serve(build, actors.SECONDS)
