"""Reverb's side of `actors`. Its server runs in the learner's process, on loopback."""

import os
import sys

import numpy as np
import reverb
import tensorflow as tf

from benchmarks import actors, protocol
from benchmarks.actors import ACTORS, BATCH, CAPACITY, CHUNK, MIN_FRAMES, RATIO, SPAWN, VECTORS
from benchmarks.workload import Case


def write(port: int, length: int) -> None:
    """Sends a step as one vector, in chunks of `length`. Both make Reverb faster."""
    # Reverb logs a warning every ten steps that wait for their chunk. Python's errors still show.
    sys.stderr = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    writer = reverb.Client(f"127.0.0.1:{port}").trajectory_writer(length + 2)
    writer.configure((), num_keep_alive_refs=length + 2, max_chunk_length=length)
    steps = np.column_stack([*VECTORS.values()]).astype(np.float32)
    writer.append(steps[0])
    while True:
        for step in steps:
            writer.append(step)
            writer.create_item("steps", 1.0, writer.history[-2:])
        writer.flush(block_until_num_items=CHUNK)


def build(case: Case) -> protocol.Timer:
    """The case's work is the length of Reverb's chunks."""
    length = int(case.work)
    table = reverb.Table(
        "steps",
        reverb.selectors.Prioritized(0.6),
        reverb.selectors.Fifo(),
        CAPACITY,
        reverb.rate_limiters.SampleToInsertRatio(RATIO, MIN_FRAMES, 8 * CHUNK * RATIO),
        signature=tf.TensorSpec([2, 12]),
    )
    server = reverb.Server([table])
    for _ in range(ACTORS):
        SPAWN.Process(target=write, args=(server.port, length), daemon=True).start()
    address = f"127.0.0.1:{server.port}"
    dataset = reverb.TrajectoryDataset.from_table_signature(address, "steps", 4 * BATCH)
    batches, client = iter(dataset.batch(BATCH).prefetch(2)), reverb.TFClient(address)

    @tf.function
    def draw_and_update() -> None:
        batch = next(batches)
        errors = tf.cast(tf.reduce_sum(batch.data, [1, 2]), tf.float64)
        client.update_priorities("steps", batch.info.key, errors)

    return actors.learner(lambda: (draw_and_update(), server))  # The server must live on.


if __name__ == "__main__":
    protocol.serve(build, actors.SECONDS)
