"""The bit-flipping task of Andrychowicz et al., 2017, "Hindsight Experience Replay".

An action flips one of n bits, and every step costs 1 until they match a random goal. An episode has
n steps at most. The environments, the buffer and a DQN run in one compiled loop.
"""

from typing import Any

import quiet  # noqa: F401

# isort: split
import keras
import numpy as np
import tensorflow as tf
from absl import app, flags
from matplotlib import figure

import tfper

BITS = flags.DEFINE_multi_integer("bits", [10, 25, 40], "The sizes of the task.", lower_bound=2)
STEPS = flags.DEFINE_integer("steps", 10_000, "Training steps of each run.", lower_bound=10)
SEEDS = flags.DEFINE_integer("seeds", 3, "Runs with and without hindsight.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", "her_bit_flip.png", "Where to save the plot.")

ENVIRONMENTS, BATCH_SIZE, ROUNDS, GAMMA, TAU, EXPLORATION = 16, 128, 10, 0.98, 0.005, 0.2
HINDSIGHT = {"with hindsight": 0.8, "without": 0.0}
"""The share of the transitions whose goal is replaced by a later state of their episode."""


def make_network(bits: int) -> keras.Model:
    hidden = keras.layers.Dense(256, "relu")
    return keras.Sequential([keras.Input([2 * bits]), hidden, keras.layers.Dense(bits)])


def goals(state: Any, goal: Any) -> dict[str, Any]:
    """Returns an observation, in the form that `tfper.relabel` takes."""
    return {"achieved_goal": state, "desired_goal": goal}


def is_reached(state: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(state == goal, 1)


def reward_for(state: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
    return tf.where(is_reached(state, goal), 0.0, -1.0)


class Experiment:
    """A DQN on the task with `bits` bits. Its compiled functions serve all runs."""

    def __init__(self, bits: int) -> None:
        self.bits, self.random = bits, tf.random.Generator.from_seed(0)
        self.online, self.target = make_network(bits), make_network(bits)
        self.optimizer = keras.optimizers.Adam(1e-3)
        self.optimizer.build(self.online.weights)
        self.initial_optimizer = [variable.numpy() for variable in self.optimizer.variables]
        state, flag = tf.TensorSpec([bits], tf.bool), tf.TensorSpec([], tf.bool)
        frame = {"observation": goals(state, state), "action": tf.TensorSpec([], tf.int32)}
        self.buffer = tfper.PrioritizedReplay(
            frame | {"reward": tf.TensorSpec([]), "terminated": flag, "truncated": flag},
            batch_size=ENVIRONMENTS,
            max_length=20_000,
            autoreset="same_step",
            final_observations=True,
            windows="transitions",
            beta=0.4,  # A step always has the same outcome, so there is little bias to remove.
        )

    def run(self, hindsight: float, seed: int) -> list[float]:
        """Trains a new agent, and returns its rate of success after each round."""
        keras.utils.set_random_seed(seed)
        self.random.reset_from_seed(seed)
        weights = make_network(self.bits).get_weights()
        for network in self.online, self.target:
            network.set_weights(weights)
        self.optimizer.set_weights(self.initial_optimizer)
        self.buffer.clear()
        rates = []
        for _ in range(ROUNDS):
            self.train(tf.constant(hindsight))
            rates.append(float(self.success()))
        return rates

    def random_bits(self, rows: int) -> tf.Tensor:
        return self.random.uniform([rows, self.bits]) < 0.5

    def values(self, network: keras.Model, state: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
        return network(tf.where(tf.concat([state, goal], 1), 1.0, -1.0))

    def flip(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return state ^ tf.one_hot(action, self.bits, True, False)

    @tf.function(jit_compile=True)
    def train(self, hindsight: tf.Tensor) -> None:
        """Starts new episodes, and takes a step of each environment before each training step."""
        self.buffer.end_episodes()
        state, goal = self.random_bits(ENVIRONMENTS), self.random_bits(ENVIRONMENTS)
        time = tf.zeros([ENVIRONMENTS], tf.int32)
        for _ in tf.range(STEPS.value // ROUNDS):
            greedy = tf.argmax(self.values(self.online, state, goal), 1, tf.int32)
            explore = self.random.uniform([ENVIRONMENTS]) < EXPLORATION
            action = tf.where(
                explore, self.random.uniform([ENVIRONMENTS], 0, self.bits, tf.int32), greedy
            )
            following, time = self.flip(state, action), time + 1
            reward, is_late = reward_for(following, goal), time == self.bits
            reached = reward == 0
            step = {"observation": goals(state, goal), "action": action}
            step |= {"reward": reward, "terminated": reached, "truncated": is_late}
            self.buffer.add_batch(step, final_observations=goals(following, goal))
            ended = (reached | is_late)[:, None]
            state = tf.where(ended, self.random_bits(ENVIRONMENTS), following)
            goal = tf.where(ended, self.random_bits(ENVIRONMENTS), goal)
            time = tf.where(ended[:, 0], 0, time)
            self.learn(hindsight)

    def learn(self, hindsight: tf.Tensor) -> None:
        batch, info = self.buffer.sample_transitions(BATCH_SIZE, gamma=GAMMA)
        seed = self.random.make_seeds(1)[:, 0]
        batch = tfper.relabel(
            self.buffer,
            batch,
            info.keys,
            reward_for,
            hindsight,
            self.bits,
            seed,
            terminated_fn=is_reached,
        )
        now, then = batch.frame["observation"], batch.next_frame["observation"]
        goal = now["desired_goal"]
        value = tf.reduce_max(self.values(self.target, then["achieved_goal"], goal), 1)
        targets = batch.returns + batch.discounts * tf.minimum(value, 0)
        with tf.GradientTape() as tape:
            values = self.values(self.online, now["achieved_goal"], goal)
            errors = targets - tf.gather(values, batch.frame["action"], batch_dims=1)
            loss = tf.reduce_mean(info.weights * errors**2)
        self.optimizer.apply(tape.gradient(loss, self.online.weights))
        self.buffer.update_priorities(info.keys, errors)
        for slow, fast in zip(self.target.weights, self.online.weights, strict=True):
            slow.assign(slow + TAU * (fast - slow))

    @tf.function(jit_compile=True)
    def success(self) -> tf.Tensor:
        """Returns the share of 1,000 greedy episodes that reach their goal."""
        state, goal = self.random_bits(1000), self.random_bits(1000)
        reached = tf.zeros([1000], tf.bool)
        for _ in tf.range(self.bits):
            state = self.flip(state, tf.argmax(self.values(self.online, state, goal), 1))
            reached |= is_reached(state, goal)
        return tf.reduce_mean(tf.cast(reached, tf.float32))


def main(_: list[str]) -> None:
    chart = figure.Figure((3.5 * len(BITS.value), 3), layout="constrained")
    steps = np.arange(1, ROUNDS + 1) * (STEPS.value // ROUNDS)
    (panels,) = chart.subplots(1, len(BITS.value), sharey=True, squeeze=False)
    for bits, axes in zip(BITS.value, panels, strict=True):
        experiment = Experiment(bits)
        for name, share in HINDSIGHT.items():
            rates = np.array([experiment.run(share, seed) for seed in range(SEEDS.value)])
            print(f"{bits} bits, {name}: success", *[f"{x:.2f}" for x in rates[:, -1]], flush=True)
            axes.plot(steps, rates.mean(0), marker=".", label=name)
            axes.fill_between(steps, rates.min(0), rates.max(0), alpha=0.2)
        axes.set(title=f"{bits} bits", xlabel="training steps")
    panels[0].set(ylabel=f"success: mean and range of {SEEDS.value} seeds")
    panels[0].legend()
    chart.savefig(PLOT.value)
    print(f"Saved the plot to {PLOT.value}")


if __name__ == "__main__":
    app.run(main)
