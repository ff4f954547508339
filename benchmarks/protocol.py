"""How the benchmark talks to a contender, which runs in an environment and process of its own.

A request is a line such as `cycle vector 20 256`: the work, the kind of frame, the capacity's
base-2 logarithm, the batch size, and maybe the steps in a transition. The answer
is the microseconds that one turn took.
"""

import functools
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.workload import Case

BYTES_HELD: dict[str, int] = {}
"""The size of the buffer that was last built for transitions, which the work "memory" asks for."""

Timer = Callable[[int], float]
"""Runs a number of turns, and returns the seconds they took."""


def repeat(turn: Callable[[], object]) -> Timer:
    """Times a loop in Python."""

    def run(turns: int) -> float:
        start = time.perf_counter()
        for _ in range(turns):
            turn()
        return time.perf_counter() - start

    return run


def start(python: str, module: str, checkout: str = ".", **environment: str) -> subprocess.Popen:
    """Starts a contender, which takes its code from `checkout`."""
    return subprocess.Popen(
        [python, "-m", f"benchmarks.{module}"],
        cwd=checkout,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore", **environment},
    )


def ask(contender: subprocess.Popen, case: Case) -> float:
    """Returns the microseconds of a turn. An `n_step` of 1 is left out, for older checkouts."""
    print(*case[: 4 + (case.n_step > 1)], file=contender.stdin, flush=True)
    assert contender.stdout
    return float(contender.stdout.readline())


def in_rounds(measures: Sequence[Callable[[], float]], rounds: int) -> np.ndarray:
    """Returns `[measures, rounds]` results. A first round warms up, and is dropped.

    The order changes from round to round, since a contender is slower after some than others.
    """
    results, random = np.zeros([len(measures), rounds + 1]), np.random.default_rng(0)
    for column in results.T:
        for i in random.permutation(len(measures)).tolist():
            column[i] = measures[i]()
    return results[:, 1:]


def interleaved(requests: Sequence[tuple[subprocess.Popen, Case]], rounds: int) -> np.ndarray:
    """Returns `[requests, rounds]` microseconds."""
    return in_rounds([functools.partial(ask, *request) for request in requests], rounds)


def serve(build: Callable[[Case], Timer], duration: float = 0.25) -> None:
    """Answers requests until the input ends, each by timing for about `duration` seconds.

    A case is built and warmed up when first asked for.
    """
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.

    @functools.lru_cache(maxsize=3)  # No row has more cases, and all rows' would not fit in memory.
    def prepare(case: Case) -> tuple[Timer, int]:
        gc.collect()
        timer, turns = build(case), 1
        timer(2)
        while (seconds := timer(turns)) < duration / 4:
            turns *= 2
        return timer, max(round(turns * duration / seconds), 1)

    for line in sys.stdin:
        case = Case.parse(line)
        if case.work.endswith("memory"):
            print(BYTES_HELD[case.work] / 1e6, file=answers, flush=True)
            continue
        timer, turns = prepare(case)
        print(timer(turns) / turns * 1e6, file=answers, flush=True)
