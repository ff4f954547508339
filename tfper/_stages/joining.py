"""Joins neighbouring stages that agree on their device and kernels, each group into one program."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence

import tensorflow as tf

from tfper._stages.devices import Counter, DeviceFunction
from tfper._stages.stage import TracedStage, Values, leaves_of, refilled

Leaves = dict[str, list[tf.Tensor]]
"""Values as flat lists. Nests take too long to handle at every call."""


def groups(stages: Sequence[TracedStage]) -> list[list[TracedStage]]:
    neighbours = itertools.groupby(stages, lambda stage: (stage.device, stage.kernels.xla))
    return [list(group) for _, group in neighbours]


def joined(stages: Sequence[TracedStage]) -> TracedStage:
    """Returns one stage that runs all of a group."""
    takes: dict[str, None] = {}
    gives: Values = {}
    for stage in stages:
        takes |= {name: None for name in stage.takes if name not in gives}
        gives |= stage.gives

    def run(values: Values) -> Values:
        for stage in stages:
            values = values | stage.run(values)
        return values

    name = " and ".join(stage.name for stage in stages)
    return dataclasses.replace(stages[0], name=name, run=run, takes=tuple(takes), gives=gives)


def then(stage: TracedStage, action: Callable[[Values], None]) -> TracedStage:
    """Returns a stage that also hands its results to `action`."""

    def run(values: Values) -> Values:
        results = stage.run(values)
        action(results)
        return results

    return dataclasses.replace(stage, run=run)


class Programs:
    """Runs stages in their order, with one call for each group."""

    def __init__(
        self,
        stages: Sequence[TracedStage],
        inputs: Values,
        outputs: Collection[str],
        counter: Counter | None = None,
    ) -> None:
        """`inputs` has the specs of what a call brings, and `outputs` names what it wants."""
        parts = [joined(group) for group in groups(stages)]
        specs = dict(inputs)
        self._programs: list[_Program] = []
        for index, part in enumerate(parts):
            wanted = {*outputs, *[name for later in parts[index + 1 :] for name in later.takes]}
            self._programs.append(_Program(part, specs, wanted, counter))
            specs |= part.gives

    def __call__(self, values: Leaves) -> Leaves:
        """Adds the outputs to `values`, and returns that."""
        for program in self._programs:
            program(values)
        return values


class _Program:
    def __init__(
        self, stage: TracedStage, specs: Values, wanted: set[str], counter: Counter | None
    ) -> None:
        self._takes = stage.takes
        self._gives: dict[str, slice] = {}
        start = 0
        for name in [name for name in stage.gives if name in wanted]:
            self._gives[name] = slice(start, start + len(leaves_of(stage.gives[name])))
            start = self._gives[name].stop
        input_specs = [specs[name] for name in stage.takes]
        takes = self._takes
        gives = tuple(self._gives)

        def program(*inputs: tf.Tensor) -> list[tf.Tensor]:
            results = stage.run(dict(zip(takes, refilled(input_specs, inputs), strict=True)))
            return leaves_of([results[name] for name in gives])

        flat_specs = leaves_of(input_specs)
        self._call = DeviceFunction(program, flat_specs, stage.device, stage.kernels.xla, counter)

    def __call__(self, values: Leaves) -> None:
        results = self._call([tensor for name in self._takes for tensor in values[name]])
        for name, part in self._gives.items():
            values[name] = results[part]
