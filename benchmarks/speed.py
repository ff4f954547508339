"""Times tfper beside its peers, and prints the tables of docs/performance.md.

python -m benchmarks.speed --new PYTHON --old PYTHON --peers PYTHON --sb3 PYTHON [--only=REGEX]

Each contender has a process of its own, and one runs at a time. A round times every contender of
a row once, so that a slow spell hits them alike. A ratio is that of the medians.
"""

import argparse
import contextlib
import re
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks import protocol
from benchmarks.workload import AS_RECORDED, BATCHES, NETWORK_NAMES, Case

NEW, OLD, SB3 = "tfper, TF 2.22", "tfper, TF 2.15", "Stable-Baselines3"
# The interpreter, the module, and how the work is named there.
CONTENDERS = {
    NEW: ("new", "with_tensorflow", "{}"),
    OLD: ("old", "with_tensorflow", "{}"),
    "flashbax": ("peers", "with_peers", "flashbax:{}"),
    "cpprb": ("peers", "with_peers", "cpprb:{}"),
    SB3: ("sb3", "with_sb3", "{}"),
    "Reverb": ("old", "with_reverb", "{}"),
    "cumsum": ("new", "with_tensorflow", "cumsum"),
    "floor": ("new", "with_tensorflow", "floor"),
}
LIBRARIES = [NEW, OLD, "flashbax", "cpprb"]
EVERYONE = [*LIBRARIES, "Reverb", "cumsum"]
KEEPING_HEAP = {"MALLOC_TOP_PAD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
"""Gives the peers the settings of glibc that tfper makes for a large network."""
IMAGES = Case("cycle", "image", 15)

# The tables, each by the labels of its rows.
ITERATIONS = {
    "DQN on Gymnasium, one update a step": Case("dqn_from_python", batch=64),
    "DQN on Gymnasium, eight updates a step": Case("dqn_eight_updates", batch=64),
    "DQN in one compiled loop": Case("dqn_compiled", batch=64),
}
REAL_ITERATIONS = {
    "Nature's DQN, B=32": Case("iteration", "nature"),
    "Nature's DQN, four updates a step": Case("four_updates", "nature"),
    "SAC, B=256": Case("iteration", "sac"),
}
NETWORKS = {
    **{
        f"Plain step / README's loop: {name}": (Case("plain_step", name), Case("iteration", name))
        for name in NETWORK_NAMES
    },
    **{
        f"{label} in a compiled loop / README's loop: nature": (
            Case(work, "nature"),
            Case("iteration", "nature"),
        )
        for label, work in [
            ("The step", "own_compiled_loop"),
            ("`agent.train`", "own_step_in_loop"),
        ]
    },
}
OPERATIONS = {
    **{f"Cycle, B={batch}": (Case("cycle", batch=batch), EVERYONE) for batch in BATCHES},
    **{
        f'Cycle under "n_step", B={batch}': (Case("cycle", "episodic", batch=batch), LIBRARIES)
        for batch in BATCHES
    },
    "Cycle, 84x84x4, B=32": (IMAGES, EVERYONE),
    "A million frames from NumPy": (Case("bulk"), [NEW, OLD, "cpprb"]),
    "Add": (Case("add"), LIBRARIES),
    **{
        f"{work.title()}, B={batch}": (Case(work, batch=batch), LIBRARIES)
        for work in ("sample", "update")
        for batch in BATCHES
    },
}
PAIRS = {
    **{
        f"A stacked add / an add of whole stacks, stack axis {axis}": (
            Case("stacked_add", f"stack_{axis}", 15),
            Case("whole_add", f"stack_{axis}", 15),
        )
        for axis in ("first", "last")
    },
    "`sample` of 4 stacks a row, with `frame_stack` / without": (
        Case("stacked_windows", "stack_first", 15, n_step=3),
        Case("whole_windows", "stack_first", 15, n_step=3),
    ),
    "A hindsight draw, B=256: through padded windows / by `shift`": (
        Case("hindsight_by_windows", batch=256),
        Case("hindsight_by_keys", batch=256),
    ),
    "A step with two samplers / with two buffers": (
        Case("two_samplers", log_capacity=18, batch=256),
        Case("two_buffers", log_capacity=18, batch=256),
    ),
    "`add_batch` from NumPy / an empty compiled call": (Case("numpy_add"), Case("empty_call")),
    "A frame through `PyObserver(chunk=32)` / cpprb's add": (
        Case("observer_add"),
        Case("cpprb_add"),
    ),
    "A step of 4 CartPoles through `record` / an empty compiled call": (
        Case("record_default"),
        Case("empty_call"),
    ),
    "A CartPole step through `record(chunk=32)` / cpprb's add": (
        Case("record_step"),
        Case("cpprb_add"),
    ),
    "A million steps by `from_d4rl` / by cpprb's add": (Case("d4rl_load"), Case("cpprb_load")),
    "A NumPy add and a compiled DQN step, B=64: fed by cpprb / by tfper": (
        Case("fed_by_cpprb", batch=64),
        Case("fed_by_tfper", batch=64),
    ),
    "One compiled call per cycle / the uniform buffer, B=256": (
        Case("call", batch=256),
        Case("uniform", batch=256),
    ),
    **{
        f"Eager {name} / an empty compiled call": (Case(f"eager_{name}"), Case("empty_call"))
        for name in ("sample", "update", "can_sample")
    },
    **{
        f"Cycle with lockstep=False / without, B={batch}": (
            Case("uneven_cycle", batch=batch),
            Case("cycle", batch=batch),
        )
        for batch in BATCHES
    },
    "Cycle at capacity 2^24 / 2^14, B=256": (
        Case("cycle", "vector", 24, 256),
        Case("cycle", "vector", 14, 256),
    ),
    "Cycle of 84x84x4 frames at capacity 2^15 / 2^9": (IMAGES, IMAGES._replace(log_capacity=9)),
    "DQN iteration, usual loop / the same with tfper's buffer and train step": (
        Case("dqn_usual", batch=64),
        Case("dqn_swapped", batch=64),
    ),
    "DQN iteration, usual loop / the loop of `dqn_gym.py`": (
        Case("dqn_usual", batch=64),
        Case("dqn_from_python", batch=64),
    ),
    "DQN iteration, usual loop / compiled loop": (
        Case("dqn_usual", batch=64),
        Case("dqn_compiled", batch=64),
    ),
    "A driver's step and four updates, in four calls / by `gradient_steps=4`": (
        Case("dqn_four_calls", batch=64),
        Case("dqn_four_gradient_steps", batch=64),
    ),
    "`PrioritizedLearner.run`, without `jit_compile` / with": (
        Case("dqn_learner", batch=64),
        Case("dqn_compiled_learner", batch=64),
    ),
    **{
        f"Cycle / only gathering its frames, B={batch}": (
            Case("cycle", batch=batch),
            Case("gather", batch=batch),
        )
        for batch in BATCHES
    },
    "The same for 84x84x4 frames, B=32": (IMAGES, IMAGES._replace(work="gather")),
}


class Bench(contextlib.ExitStack):
    """The contenders' processes. Each starts when it is first asked to time something."""

    def __init__(self, interpreters: dict[str, str], rounds: int) -> None:
        super().__init__()
        self._interpreters, self._rounds = interpreters, rounds
        self._processes: dict[tuple[str, str], subprocess.Popen] = {}

    def time(self, entries: Sequence[tuple[str, Case]]) -> np.ndarray:
        """Returns `[entries, rounds]` microseconds."""
        return protocol.interleaved([self.request(*entry) for entry in entries], self._rounds)

    def request(self, contender: str, case: Case) -> tuple[subprocess.Popen, Case]:
        python, module, work = CONTENDERS[contender]
        if (python, module) not in self._processes:
            environment = KEEPING_HEAP if python in ("peers", "sb3") else {}
            process = protocol.start(self._interpreters[python], module, **environment)
            self._processes[python, module] = self.enter_context(process)
        return self._processes[python, module], case._replace(work=work.format(case.work))


def spread(times: np.ndarray) -> str:
    """The median, and half the distance between the quartiles."""
    low, median, high = np.percentile(times, [25, 50, 75])
    return f"{median:,.{int(median < 100)}f} ±{(high - low) / 2 / median:.0%}"


def row(*cells: str, heading: bool = False) -> None:
    print(*["\n"] * heading, "| " + " | ".join(cells) + " |", sep="", flush=True)
    if heading:
        row(*["---"] * len(cells))


def beside_peers(
    bench: Bench, label: str, case: Case, names: list[str], columns: list[str]
) -> None:
    """Prints a row with the times of `names`, and the lead of each version of TensorFlow."""
    times = dict(zip(names, bench.time([(name, case) for name in names]), strict=True))
    fastest = min({*names} - {NEW, OLD, "floor"}, key=lambda name: np.median(times[name]))
    ratios = [f"{np.median(times[fastest]) / np.median(times[name]):.2f}" for name in (NEW, OLD)]
    cells = {name: spread(values) for name, values in times.items()}
    for name in LIBRARIES if case.work == "transitions" else []:
        megabytes = protocol.ask(*bench.request(name, case._replace(work="memory")))
        cells[name] += f", {megabytes:,.0f} MB"
    row(label, *[cells.get(name, "") for name in columns], *ratios)


def beside_trainers(bench: Bench, label: str, case: Case) -> None:
    """Prints a row with the times of whole iterations, and the lead of 2.22 over each peer."""
    times = bench.time([(name, case) for name in (NEW, OLD, "flashbax", SB3)])
    leads = np.median(times[2:], 1) / np.median(times[0])
    row(label, *map(spread, times), *[f"{lead:.2f}" for lead in leads])


def side_by_side(bench: Bench, label: str, cases: tuple[Case, Case]) -> None:
    """Prints a row with the times of two cases and their ratio, on each version of TensorFlow."""
    cells = []
    for name in NEW, OLD:
        first, second = bench.time([(name, case) for case in cases])
        ratio = np.median(first) / np.median(second)
        cells += [f"{spread(first)} / {spread(second)}", f"{ratio:.2f}"]
    row(label, *cells)


def main(rounds: int, only: str, **interpreters: str) -> None:
    labels = [*ITERATIONS, *AS_RECORDED, *OPERATIONS, *REAL_ITERATIONS, *PAIRS, *NETWORKS]
    if not (chosen := [label for label in labels if re.search(only, label)]):
        sys.exit("\n  ".join([f"No label matches {only!r}. They are:", *labels]))
    with_jax, with_floor = [NEW, OLD, "flashbax"], [*LIBRARIES, "floor"]
    tables = [
        (with_jax, {label: (case, with_jax) for label, case in ITERATIONS.items()}),
        (with_floor, {label: (case, with_floor) for label, case in AS_RECORDED.items()}),
        (EVERYONE, OPERATIONS),
    ]
    for columns, table in tables:
        if rows := [label for label in chosen if label in table]:
            row("µs", *columns, "Fastest peer / 2.22", "/ 2.15", heading=True)
        with Bench(interpreters, rounds) as bench:  # New processes free the last table's buffers.
            for label in rows:
                beside_peers(bench, label, *table[label], columns)

    if rows := [label for label in chosen if label in REAL_ITERATIONS]:
        row("µs", NEW, OLD, "JAX", SB3, "JAX / 2.22", f"{SB3} / 2.22", heading=True)
    with Bench(interpreters, rounds) as bench:
        for label in rows:
            beside_trainers(bench, label, REAL_ITERATIONS[label])

    for pairs in PAIRS, NETWORKS:
        if rows := [label for label in chosen if label in pairs]:
            row("µs / µs", "TF 2.22", "Ratio", "TF 2.15", "Ratio", heading=True)
        with Bench(interpreters, rounds) as bench:
            for label in rows:
                side_by_side(bench, label, pairs[label])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new", required=True, help="a Python with TensorFlow 2.22")
    parser.add_argument("--old", required=True, help="a Python with TensorFlow 2.15 and Reverb")
    parser.add_argument("--peers", required=True, help="a Python with flashbax and cpprb")
    parser.add_argument("--sb3", required=True, help="a Python with Stable-Baselines3")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="only the rows whose label matches"
    )
    main(**vars(parser.parse_args()))
