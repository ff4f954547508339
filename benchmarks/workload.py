"""The settings and frames that tfper and all its peers are timed with. It needs only NumPy."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

ENVIRONMENTS, ALPHA, BETA = 8, 0.6, 0.4
EPISODE_LENGTH, GAMMA = 128, 0.99
BATCHES = (32, 256, 4096)
DQN_FRAMES, DQN_WARM_UP = 100_000, 200
NETWORK_FRAMES, NETWORK_WARM_UP = 2**14, 512
ATARI_TARGET_PERIOD, SAC_TAU = 1000, 0.005
NETWORK_NAMES = (
    *("nature", "sac", "two_layers", "minatar", "max_pooling"),
    *("impala", "layer_norm", "batch_norm", "c51", "lstm_cell"),
    *("lstm_layer", "attention", "embedding", "bfloat16", "double_nature"),
    *("efficient_rainbow", "average_pooling", "group_norm", "separable", "dilated"),
    *("conv_1d", "conv_3d", "board", "gru_cell", "gru_layer"),
    *("dropout", "residual", "td3", "ddpg", "sac_on_images"),
    *("dueling", "nature_rmsprop", "transposed", "upsampling", "grouped", "large_lstm_cell"),
    *("large_embedding", "wide_sac"),
)
"""Those of `networks.TASKS`, which needs TensorFlow."""

OBSERVATIONS: dict[str, np.ndarray] = {
    "vector": np.ones(16, np.float32),
    "episodic": np.ones(16, np.float32),  # With step types, so the default window rule applies.
    "image": np.ones((84, 84, 4), np.uint8),
    # The rest are for transitions, in the buffer that `record` builds.
    "recorded": np.ones(16, np.float32),
    "many": np.ones(64, np.float32),
    "stack_first": np.ones((4, 84, 84), np.uint8),
    "stack_last": np.ones((84, 84, 4), np.uint8),
}
STACK_AXES = {"stack_first": 0, "stack_last": 2}
SCALARS = {"action": np.int32, "reward": np.float32, "discount": np.float32}
EPISODE_FIELDS = {"step_type": np.int32, "next_step_type": np.int32, "discount": np.float32}
"""The scalars that tell where episodes start and end."""


class Case(NamedTuple):
    """One thing to time: the work, and the frames and sizes that it is done with."""

    work: str
    frames: str = "vector"
    log_capacity: int = 20
    batch: int = 32
    n_step: int = 1

    @classmethod
    def parse(cls, line: str) -> "Case":
        work, frames, *numbers = line.split()
        return cls(work, frames, *map(int, numbers))

    @property
    def capacity(self) -> int:
        return 2**self.log_capacity

    @property
    def environments(self) -> int:
        return 1024 if self.frames == "many" else ENVIRONMENTS

    def recorded_step(self, xp: Any, pick: Callable[[Any, Any], Any], time: Any) -> dict[str, Any]:
        """Returns Gymnasium's fields for each environment, picked by the time from constants.

        Episodes take 127 steps and a reset, and every other one ends at a time limit. Stacks of
        random images move on by one image, and start with one image repeated.

        Args:
          xp: NumPy, or its likeness in TensorFlow or JAX.
          pick: Maps a constant and indices to those of its rows.
          time: The number of steps so far, as int32.
        """
        random, rows = np.random.default_rng(0), np.arange(self.environments, dtype=np.int32)
        phase, like = (time + 16 * rows) & (EPISODE_LENGTH - 1), OBSERVATIONS[self.frames]
        if self.frames in STACK_AXES:  # Eight stacks of mid-episode, and then the first three.
            images = random.integers(256, size=(8, 84, 84), dtype=np.uint8)
            times = np.maximum(np.array([*range(8, 16), 0, 1, 2])[:, None] + np.arange(-3, 1), 0)
            table = np.moveaxis(images[times % 8], 1, STACK_AXES[self.frames] + 1).copy()
            observation = pick(table, xp.where(phase < 3, phase + 8, phase & 7))
        else:
            observation = pick(random.random((8, len(rows), *like.shape), np.float32), time & 7)
        ends = phase == EPISODE_LENGTH - 2
        return {
            "observation": observation,
            "action": pick(random.integers(4, size=(8, len(rows)), dtype=np.int32), time & 7),
            "reward": pick(random.random((8, len(rows)), np.float32), time & 7),
            "terminated": ends & (rows % 2 == 0),
            "truncated": ends & (rows % 2 == 1),
        }

    def step(self) -> dict[str, np.ndarray]:
        """One frame for each environment."""
        types = SCALARS | (EPISODE_FIELDS if self.frames not in ("vector", "image") else {})
        scalars = {name: np.ones(ENVIRONMENTS, dtype) for name, dtype in types.items()}
        return {"observation": np.stack([OBSERVATIONS[self.frames]] * ENVIRONMENTS), **scalars}

    def frame(self) -> dict[str, np.ndarray]:
        """One frame, with no axis for the environments."""
        return {name: x[0] for name, x in self.step().items()}

    def data_set(self) -> dict[str, np.ndarray]:
        """A million frames, or as many as the buffer holds."""
        count, random = min(10**6, self.capacity), np.random.default_rng(0)
        return {
            n: random.integers(9, size=(count, *x.shape[1:])).astype(x.dtype)
            for n, x in self.step().items()
        }

    def steps(self) -> Iterator[dict[str, np.ndarray]]:
        """Endless steps that differ from turn to turn. They are made before any is timed."""
        return itertools.cycle([{n: x + i for n, x in self.step().items()} for i in range(8)])


AS_RECORDED = {
    **{f"Recorded vectors, B={b}": Case("transitions", "recorded", 20, b, 3) for b in BATCHES},
    "1,024 environments, B=32768": Case("transitions", "many", 20, 32768, 3),
    "Atari, n=3": Case("transitions", "stack_first", 15, 32, 3),
    "Atari, n=10": Case("transitions", "stack_first", 15, 32, 10),
    "Atari, n=3, stack axis last": Case("transitions", "stack_last", 15, 32, 3),
}
"""The cycles of transitions that users run, by their labels."""


def transitions() -> Iterator[dict[str, np.ndarray]]:
    """Endless steps of one environment, each with five small fields."""
    random = np.random.default_rng(0)
    return itertools.cycle(
        {
            **{name: random.random((1, 4), np.float32) for name in ("state", "next_state")},
            **{name: random.random(1, np.float32) for name in ("reward", "discount")},
            "action": random.integers(2, size=1),
        }
        for _ in range(64)
    )
