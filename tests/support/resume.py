"""A fixed history for a buffer, and what must follow it.

As a script, it saves the buffers, records what follows in PREFIX.json, and kills itself:

    python -m tests.support.resume PREFIX
"""

import json
import os
import signal
import sys

import numpy as np
import tensorflow as tf

import tfper
from tests.support.buffers import EPISODIC

SPEC = {
    **EPISODIC,
    "observation": tf.TensorSpec([512, 2], tf.uint8),
    "action": tf.TensorSpec([], tf.int64),
    "extra": (tf.TensorSpec([3], tf.float16), tf.TensorSpec([], tf.bool), tf.TensorSpec([40])),
}
OPTIONS = {
    "plain": {"normalize": "buffer", "new_priority": "max_stored"},
    "variants": {"prioritization": "rank", "rerank_period": 2, "frame_stack": 2, "period": 2},
    "uneven": {"lockstep": False, "windows": "padded", "frame_stack": 2, "period": 2},
    "young": {
        "lockstep": False,
        "frame_stack": 2,
        "samplers": {"model": {"prioritization": "rank"}},
    },
}
UNEVEN = "uneven", "young"
LENGTHS = {"young": 40}
"""All other kinds hold 7 frames of each environment, and so are full."""

FUTURE = range(12, 15)


def build(kinds=tuple(OPTIONS), **changes):
    buffers = {
        n: tfper.PrioritizedReplay(SPEC, 2, LENGTHS.get(n, 7), **OPTIONS[n], beta=0.4, **changes)
        for n in kinds
    }
    return buffers, tf.train.Checkpoint(**buffers)


def frames(time):
    """The frames of `time`, in episodes of five frames that end at a time limit."""
    phase, lanes = time % 5, np.arange(2)
    images = np.arange(512)[:, None] + [time - (phase > 0), time] + 100 * lanes[:, None, None]
    return {
        "step_type": [[0, 1, 1, 1, 2][phase]] * 2,
        "next_step_type": [[1, 1, 1, 2, 0][phase]] * 2,
        "discount": [1, 1],
        "observation": images % 256,
        "action": -(2**40) * time + lanes,
        "extra": (np.full((2, 3), time / 2), lanes == time % 2, np.full((2, 40), time / 4)),
    }


def train(buffer, times, draw=lambda buffer: buffer.sample(4, 3)):
    """Returns a record of all that was drawn: ten lists for each draw, and then the stats."""
    record = []
    for time in times:
        buffer.add_batch(frames(time))
        if buffer.can_sample(3):
            items, info = draw(buffer)
            buffer.update_priorities(info.keys, (info.keys * 7 + time) % 5)
            drawn = [items["observation"][..., 511, :], items["action"], *items["extra"][:2]]
            drawn += [items["extra"][2][..., 39], *info, buffer.priorities(info.keys)]
            record += [np.float64(x).ravel().tolist() for x in drawn]
    stats = buffer.stats()
    return [*record, [float(x) for x in stats[:-1]]]


def past(buffers):
    for kind, buffer in buffers.items():
        buffer.add_batch(frames(0))
        buffer.clear()
        if kind in UNEVEN:
            buffer.add_batch(frames(0), environments=[-1, 1])
        train(buffer, range(12))
        buffer.set_alpha(0.5)
        buffer.update_priorities([0, 24, 25, 23], [1, np.nan, 9, 2])
        if kind == "uneven":
            buffer.end_episodes([0])


def future(buffers):
    return {name: train(buffer, FUTURE) for name, buffer in buffers.items()}


if __name__ == "__main__":
    prefix = sys.argv[1]
    buffers, checkpoint = build(seed=1)
    past(buffers)
    checkpoint.write(prefix)
    with open(f"{prefix}.json", "w") as file:
        json.dump(future(buffers), file)
    os.kill(os.getpid(), signal.SIGKILL)
