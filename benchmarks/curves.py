"""The learning curves of `benchmarks.priorities`, and the areas under them."""

import collections
import csv
import pathlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import integrate, stats

RESULTS = pathlib.Path(__file__).parents[1] / "docs" / "results"

Axis = Literal["step", "seconds"]


class Point(NamedTuple):
    task: str
    draws: str
    seed: int
    step: int
    seconds: float
    mean_return: float


class Interval(NamedTuple):
    mean: float
    half_width: float


def read_points(path: pathlib.Path) -> list[Point]:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    return [
        Point(task, draws, int(seed), int(step), float(seconds), float(mean_return))
        for task, draws, seed, step, seconds, mean_return in rows
    ]


def areas(points: Sequence[Point], axis: Axis) -> dict[str, list[float]]:
    """Returns the mean height of each seed's curve, by the kind of draws, for one task's points.

    All curves are cut where the shortest ends, so that a slower run gains nothing from its time.
    """
    curves = collections.defaultdict(list)
    for point in sorted(points, key=lambda x: (x.seed, x.step)):
        curves[point.draws, point.seed].append(point)
    end = min(getattr(curve[-1], axis) for curve in curves.values())

    by_draws = collections.defaultdict(list)
    for (draws, _), curve in curves.items():
        places = [getattr(point, axis) for point in curve]
        kept = [*[place for place in places if place < end], end]
        heights = np.interp(kept, places, [point.mean_return for point in curve])
        by_draws[draws].append(integrate.trapezoid(heights, kept) / end)
    return dict(by_draws)


def interval(values: Sequence[float]) -> Interval:
    """Returns the mean, with Student's 95% confidence interval."""
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Interval(float(np.mean(values)), float(half_width))
