"""Times two actor processes and a learner that a rate limiter ties together, beside Reverb.

python -m benchmarks.actors --new PYTHON --old PYTHON

The actors play no game: they send ready frames as fast as they may. Reverb needs TensorFlow 2.15,
so tfper is timed on that too.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import protocol, speed
from benchmarks.workload import Case

ACTORS, CHUNK, BATCH, RATIO, MIN_FRAMES, CAPACITY = 2, 64, 256, 8, 1000, 2**16
REVERB_CHUNKS = 1, 8, CHUNK
ROUNDS, SECONDS = 9, 1.5
"""A round is long, so that what the actors have sent before it counts for little."""
SPAWN = multiprocessing.get_context("spawn")


def rollout(observations: np.ndarray) -> dict[str, np.ndarray]:
    flags: dict[str, Any] = dict.fromkeys(["terminated", "truncated"], np.zeros(CHUNK, bool))
    numbers: dict[str, Any] = {
        "action": np.zeros(CHUNK, np.int64),
        "reward": np.ones(CHUNK, np.float32),
    }
    return {"observation": observations, **numbers, **flags}


VECTORS = rollout(np.random.default_rng(0).random((CHUNK, 8), np.float32))


def learner(turn: Callable[[], object]) -> protocol.Timer:
    """Times a learner. It then waits, as its actors go on until the limiter holds them back."""

    def run(turns: int) -> float:
        seconds = protocol.repeat(turn)(turns)
        time.sleep(0.3)
        return seconds

    return run


def main(new: str, old: str) -> None:
    with (
        protocol.start(new, "with_inbox") as on_new,
        protocol.start(old, "with_inbox") as on_old,
        protocol.start(old, "with_reverb_actors") as reverb,
    ):
        ours = {speed.NEW: on_new, speed.OLD: on_old}
        requests = {
            f"{name}, by `{way}`": (process, Case(way))
            for name, process in ours.items()
            for way in ("PyObserver", "add_sequence")
        }
        requests |= {f"Reverb, chunks of {n}": (reverb, Case(f"{n}")) for n in REVERB_CHUNKS}
        times = protocol.interleaved([*requests.values()], ROUNDS)
        rates = dict(zip(requests, BATCH * 1e6 / times, strict=True))
        best = max(np.median(rate) for name, rate in rates.items() if "Reverb" in name)
        speed.row("", "Steps a second", "Rows a second", "Times Reverb's best", heading=True)
        for name, rate in rates.items():
            speed.row(
                name, *map(speed.spread, (rate / RATIO, rate)), f"{np.median(rate) / best:.1f}"
            )

        times = protocol.interleaved([(process, Case("atari")) for process in ours.values()], 3)
        speed.row("The learner's µs for a step of Atari stacks", *ours, heading=True)
        speed.row("", *map(speed.spread, times / CHUNK))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new", required=True, help="a Python with TensorFlow 2.22")
    parser.add_argument("--old", required=True, help="a Python with TensorFlow 2.15 and Reverb")
    main(**vars(parser.parse_args()))
