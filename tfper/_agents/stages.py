"""The stages of a train step: draw from each buffer, transform, learn, and write back."""

import functools
from typing import Any

import tensorflow as tf

from tfper._agents.batches import Batch, Batches
from tfper._agents.learning import Learning
from tfper._agents.trainers.trainer import Trainer
from tfper._python.attributes import dicts_of
from tfper._python.values import PythonValues
from tfper._sampling.draws import SampleInfo
from tfper._stages import status
from tfper._stages.seeding import RandomStream
from tfper._stages.stage import Stage, UserStage
from tfper._stages.step import Step
from tfper._writing.ring import NO_KEY
from tfper._xla import sessions

LOSS_INFO = "loss info"


def build_step(
    learning: Learning, parts: list[Batches], device: str, times: int, min_frames: int | None
) -> Step:
    """Returns the step that trains on a batch from each part. `device` is the agent's."""
    trainer = learning.trainer
    counter = trainer.agent.train_step_counter if trainer.counts_one_step else None

    def random_on(device: str) -> RandomStream | None:
        return None if learning.on_replicas or sessions.in_use() else RandomStream(device, counter)

    random = random_on(device)
    numbers = [f" {i}" for i in range(len(parts))] if len(parts) > 1 else [""]
    sources = [_Source(part, number) for part, number in zip(parts, numbers, strict=True)]
    transforms = [x.transform(random_on(x.device)) for x in sources if x.part.has_transform]
    draw_statuses = tuple(source.status for source in sources)
    learn = UserStage(
        name="learn",
        function=learning.learn,
        device=device,
        takes=tuple(source.batch for source in sources),
        gives=(LOSS_INFO, *[source.errors for source in sources]),
        random=random,
        after=draw_statuses + tuple(transform.status for transform in transforms),
        is_stock=trainer.is_stock,
    )
    draws = [source.draw() for source in sources]
    write_backs = [source.write_back(draw_statuses) for source in sources]

    def can_draw() -> tf.Tensor:
        others = [part.can_draw(None) for part in parts[1:]]
        return functools.reduce(tf.logical_and, others, parts[0].can_draw(min_frames))

    sinks = [part.core.sink for part in parts]
    return Step(
        stages=[*draws, *transforms, learn, *write_backs],
        learn=learn,
        result=LOSS_INFO,
        times=times,
        can_draw=can_draw,
        has_min_frames=min_frames is not None,
        count_clears=lambda: sum([sink.count_clears() for sink in sinks]),
        counter=counter,
        summarize=learning.summarize,
        on_replicas=learning.on_replicas,
        python=PythonValues(device, [trainer.agent, *_rate_schedules(trainer)], trainer.optimizers),
    )


def _rate_schedules(trainer: Trainer) -> list[Any]:
    dicts = [entries for optimizer in trainer.optimizers for entries in dicts_of(optimizer)]
    settings = [value for entries in dicts for value in entries.values()]
    kind = tf.keras.optimizers.schedules.LearningRateSchedule
    return [value for value in settings if isinstance(value, kind)]


class _Source:
    """The stages of one buffer, and the names of their values."""

    def __init__(self, part: Batches, number: str) -> None:
        self.part = part
        self._number = number
        self.device = part.core.placement.device
        self.batch = f"batch{number}"
        self.errors = f"errors{number}"
        self.status = f"status of draw{number}"
        self._drawn = f"drawn{number}"
        self._keys = f"keys{number}"

    def draw(self) -> Stage:
        """Without a transform it gives the agent's batch, so that no more goes to its device."""
        part = self.part

        def draw() -> tuple[Any, tf.Tensor, tf.Tensor]:
            items, info = part.sample()
            result = (items, info) if part.has_transform else part.prepare(items, info)
            return result, info.keys, status.of_draw(info.keys)

        gives = self._drawn if part.has_transform else self.batch, self._keys, self.status
        return Stage(f"draw{self._number}", draw, self.device, takes=(), gives=gives)

    def transform(self, random: RandomStream | None) -> UserStage:
        def transform(drawn: tuple[Any, SampleInfo]) -> tuple[Batch]:
            items, info = drawn
            return (self.part.prepare(items, info),)

        return UserStage(
            name=f"transform{self._number}",
            function=transform,
            device=self.device,
            takes=(self._drawn,),
            gives=(self.batch,),
            random=random,
            is_quick_to_trace=True,
        )

    def write_back(self, draw_statuses: tuple[str, ...]) -> Stage:
        """It changes no priority if another buffer had nothing to draw."""
        others = tuple(name for name in draw_statuses if name != self.status)

        def write_back(keys: tf.Tensor, errors: tf.Tensor, *statuses: tf.Tensor) -> tuple[()]:
            if statuses:
                keys = tf.where(status.has_passed(status.first_of(statuses)), keys, NO_KEY)
            self.part.buffer.update_priorities(keys, errors)
            return ()

        takes = self._keys, self.errors, *others
        return Stage(f"write back{self._number}", write_back, self.device, takes, gives=())
