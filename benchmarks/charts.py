"""Draws the manual's charts from the curves in `docs/results`, and prints the table of areas.

python -m benchmarks.charts
"""

import csv
from typing import NamedTuple

import numpy as np
from matplotlib import axes, figure

from benchmarks import curves
from benchmarks.curves import RESULTS, Axis, Point

TASK_TITLES = {
    "cartpole": "CartPole",
    "frozen_lake": "FrozenLake 8x8\nrare rewards",
    "noisy_acrobot": "Acrobot\nnoisy rewards",
    "pendulum": "Pendulum\nSAC",
    "breakout": "MinAtar's Breakout\nimages",
}
SHOWN_DRAWS = "uniform", "default", "annealed"
AXIS_TITLES: dict[Axis, str] = {"step": "steps", "seconds": "seconds"}


class Percentiles(NamedTuple):
    low: float
    median: float
    high: float


PUBLISHED = {
    "jamesbond": Percentiles(266, 351, 440),
    "road_runner": Percentiles(5_450, 10_407, 16_808),
}
"""The 5th, 50th and 95th of the final scores of DrQ(ε), in 100 runs by Agarwal et al. (2021)."""
ATARI_AGENTS = {"drq": "DrQ(ε)", "rainbow": "Data-efficient Rainbow"}


def draw_atari() -> None:
    chart = figure.Figure((9, 3.2), layout="constrained")
    for game, panel in zip(PUBLISHED, chart.subplots(1, len(PUBLISHED)), strict=True):
        published = PUBLISHED[game]
        label = "Published DrQ(ε) at the end, 5% to 95%"
        panel.axhspan(published.low, published.high, color="0.9", label=label)
        panel.axhline(published.median, color="0.6", linewidth=1)
        for agent, title in ATARI_AGENTS.items():
            for path in sorted(RESULTS.glob(f"{agent}-{game}-*.csv")):
                rows = list(csv.DictReader(path.read_text().splitlines()))
                steps = [int(row["step"]) for row in rows]
                panel.plot(steps, [float(row["mean_return"]) for row in rows], ".-", label=title)
        panel.set(title=game, xlabel="steps", ylabel="score", xlim=0)
        panel.set_ylim(0, 1.35 * panel.get_ylim()[1])  # The legend needs room.
        panel.legend(loc="upper left", fontsize="small", frameon=False)
    chart.savefig(RESULTS.parent / "atari.png")


def draw_priorities(points: list[Point]) -> None:
    chart = figure.Figure((12, 5), layout="constrained")
    panels = chart.subplots(len(AXIS_TITLES), len(TASK_TITLES), sharex=True, sharey="col")
    for column, (task, title) in enumerate(TASK_TITLES.items()):
        panels[0, column].set_title(title)
        shown = [x for x in points if x.task == task and x.draws in SHOWN_DRAWS]
        for row, (axis, name) in enumerate(AXIS_TITLES.items()):
            panels[row, 0].set_ylabel(f"mean return over all {name}")
            _draw_areas(panels[row, column], curves.areas(shown, axis))
    chart.savefig(RESULTS.parent / "priorities.png")


def _draw_areas(panel: axes.Axes, areas: dict[str, list[float]]) -> None:
    for place, draws in enumerate(SHOWN_DRAWS):
        mean, half_width = curves.interval(areas[draws])
        panel.errorbar(place, mean, half_width, fmt="o", capsize=4, color=f"C{place}")
        panel.plot(np.full(len(areas[draws]), place + 0.2), areas[draws], ".", color="0.6")
    panel.set_xticks(range(len(SHOWN_DRAWS)), SHOWN_DRAWS)


def print_areas(points: list[Point]) -> None:
    """Prints a row for each task and axis, and a column for each kind of draws."""
    for axis, name in AXIS_TITLES.items():
        for task in TASK_TITLES:
            areas = curves.areas([x for x in points if x.task == task], axis)
            areas["default minus uniform"] = [*np.subtract(areas["default"], areas["uniform"])]
            intervals = {draws: curves.interval(values) for draws, values in areas.items()}
            cells = [f"{draws} {x.mean:.3g} ± {x.half_width:.3g}" for draws, x in intervals.items()]
            print(f"{task} by {name}", *cells, sep=" | ")


if __name__ == "__main__":
    draw_atari()
    all_points = curves.read_points(RESULTS / "priorities.csv")
    draw_priorities(all_points)
    print_areas(all_points)
