"""Writes and draws 10^8 times in float32, and checks every draw against a record kept in NumPy.

python -m benchmarks.soak tfper|flashbax [COUNT]

The buffer is part-filled for the first two fifths of the run, and then wraps. Half of the writes
go to frames just drawn, and half to any stored frame.
"""

import sys
from typing import Any

import numpy as np

ENVIRONMENTS, BATCH, BETA = 32, 4096, 0.4
DIVERGED = np.array([np.nan, np.inf, 3e38, 1e-45], np.float32)


class Tfper:
    """Like `Flashbax`, it names a frame by the number of frames before it, which it also stores."""

    def __init__(self, length: int) -> None:
        import tensorflow as tf

        import tfper

        spec = tf.TensorSpec([], tf.int32)
        self._buffer = tfper.PrioritizedReplay(
            spec, ENVIRONMENTS, length, alpha=1, beta=BETA, epsilon=0, seed=0
        )
        self._fresh = tfper.SumTree(ENVIRONMENTS * length)

    def add(self, frames: np.ndarray) -> None:
        self._buffer.add_batch(frames + 1)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        stored, info = self._buffer.sample(BATCH)
        return stored.numpy() - 1, info.weights.numpy()

    def write(self, frames: np.ndarray, priorities: np.ndarray) -> None:
        self._buffer.update_priorities(frames, priorities)

    def trees(self, priorities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nodes, root first, and those of a tree built afresh from `priorities`."""
        masses = np.clip(priorities, 2.0**-126, 2.0**125 / len(priorities))
        self._fresh.update(np.arange(len(masses)), np.where(priorities > 0, masses, 0))
        return self._buffer._placement.variables["nodes"].numpy(), self._fresh.variables[0].numpy()


class Flashbax:
    def __init__(self, length: int) -> None:
        import flashbax
        import jax

        buffer = flashbax.make_prioritised_trajectory_buffer(
            ENVIRONMENTS, BATCH, 1, 1, 1, max_length_time_axis=length, priority_exponent=1.0
        )
        self._length, self._state = length, buffer.init(jax.numpy.int32(0))
        self._add = jax.jit(buffer.add, donate_argnums=0)
        self._write = jax.jit(buffer.set_priorities, donate_argnums=0)
        self._draw = jax.jit(lambda state, turn: buffer.sample(state, jax.random.key(turn)))
        self._turn = 0

    def add(self, frames: np.ndarray) -> None:
        self._state = self._add(self._state, frames[:, None] + 1)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        self._turn += 1
        sample = self._draw(self._state, self._turn)
        weights = np.asarray(sample.probabilities) ** -BETA
        return np.asarray(sample.experience)[:, 0] - 1, weights / weights.max()

    def write(self, frames: np.ndarray, priorities: np.ndarray) -> None:
        indices = frames % ENVIRONMENTS * self._length + frames // ENVIRONMENTS % self._length
        self._state = self._write(self._state, indices, priorities)

    def trees(self, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nodes = np.asarray(self._state.sum_tree_state.nodes)
        levels = [nodes[len(nodes) // 2 :]]
        while len(levels[0]) > 1:
            levels.insert(0, levels[0][::2] + levels[0][1::2])
        return nodes, np.concatenate(levels)


def hostile(random: np.random.Generator, count: int, diverged: bool) -> np.ndarray:
    """A quarter are zero, and the rest spread from 1e-12 to 1e12. One in 10^4 may have diverged."""
    priorities = (10 ** random.uniform(-12, 12, count)).astype(np.float32)
    priorities[random.random(count) < 1 / 4] = 0
    rare = diverged & (random.random(count) < 1e-4)
    return np.where(rare, random.choice(DIVERGED, count), priorities)


def soak(library: Any, count: int, diverged: bool) -> dict[str, Any]:
    turns, random = -(-count // BATCH), np.random.default_rng(0)
    length = turns * 2 // 5
    buffer, capacity = library(length), ENVIRONMENTS * length
    record, largest = np.zeros(capacity, np.float32), np.float32(1)
    bad_draws = bad_weights = 0
    for turn in range(turns):
        new = np.arange(ENVIRONMENTS, dtype=np.int32) + turn * ENVIRONMENTS
        buffer.add(new)
        record[new % capacity] = largest
        oldest = max(new[-1] + 1 - capacity, 0)

        drawn, weights = buffer.draw()
        bad_draws += np.sum((drawn < oldest) | (record[drawn % capacity] == 0))
        bad_weights += np.sum(~np.isfinite(weights))

        anywhere = random.integers(oldest, new[-1] + 1, BATCH, np.int32)
        frames = np.where((drawn >= oldest) & (random.random(BATCH) < 1 / 2), drawn, anywhere)
        # Duplicates bring equal priorities, since the libraries differ on which one wins.
        distinct, places = np.unique(frames, return_inverse=True)
        priorities = hostile(random, len(distinct), diverged)
        buffer.write(frames, priorities[places])
        finite = np.isfinite(priorities)
        record[distinct[finite] % capacity] = priorities[finite]
        largest = priorities.max(initial=largest, where=priorities <= 1e12)

    nodes, fresh = buffer.trees(record)
    return {
        "writes, and draws": turns * BATCH,
        "draws of an empty slot or a zero priority": bad_draws,
        "weights that are not finite": bad_weights,
        "nodes that differ from a fresh tree's": np.sum(
            nodes.view(np.uint32) != fresh.view(np.uint32)
        ),
        "root, over a fresh tree's": float(nodes[0] / fresh[0]),
    }


def main(name: str, count: int = 10**8) -> int:
    faults = 0
    for diverged in False, True:
        print(f"{name}, {'with NaN, inf, 3e38 and denormals' if diverged else 'finite priorities'}")
        with np.errstate(all="ignore"):
            figures = soak({"tfper": Tfper, "flashbax": Flashbax}[name], count, diverged)
        for label, figure in figures.items():
            print(f"  {label:44}{figure:>14,}", flush=True)
        faults += sum(list(figures.values())[1:4])
    return int(name == "tfper" and faults > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
