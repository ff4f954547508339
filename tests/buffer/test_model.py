"""Drives the buffer and a float64 model of it through the same random operations."""

import copy
import functools
import itertools
import math

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import stateful
from hypothesis import strategies as st

import tfper
from tests.support import buffers
from tests.support.buffers import EPISODIC, FIRST, FLAGS, LAST, MID
from tests.support.model import Model

AS_RECORDED = {"autoreset": "next_step", "windows": "transitions", "lockstep": False}
OTHERS = [
    {"batch_size": 3, "max_length": 7, "alpha": 1.0, "epsilon": 0.0},
    {"batch_size": 2, "max_length": 5, "windows": "transitions", "new_priority": "max_stored"},
    {
        "batch_size": 2,
        "max_length": 6,
        "autoreset": "same_step",
        "windows": "transitions",
        "prioritization": "rank",
        "rerank_period": 2,
    },
    {
        "batch_size": 3,
        "max_length": 5,
        "lockstep": False,
        "autoreset": "next_step",
        "windows": "padded",
        "period": 2,
        "frame_stack": 3,
        "normalize": "buffer",
        "prioritization": "rank",
        "rerank_period": 2,
    },
    {"batch_size": 1, "max_length": 1, "windows": "any", "normalize": "buffer"},
    {
        "batch_size": 7,
        "max_length": 5,
        "windows": "any",
        "normalize": "buffer",
        "new_priority": "max_stored",
        "stratified": False,
        "epsilon": 0.0,
    },
    {"batch_size": 2, "max_length": 7, "prioritization": "rank", "rerank_period": 3},
    {"batch_size": 1, "max_length": 11, "prioritization": "lap", "min_priority": 0.5, "period": 3},
    {"batch_size": 2, "max_length": 5, "frame_stack": 3, "period": 2, "normalize": "buffer"},
    {"batch_size": 2, "max_length": 9, "windows": "padded", "period": 2, "normalize": "buffer"},
    {
        "batch_size": 2,
        "max_length": 6,
        "autoreset": "next_step",
        "frame_stack": tfper.FrameStack(3, padding="zero"),
        "num_steps": 3,
    },
    {
        "batch_size": 2,
        "max_length": 7,
        "autoreset": "same_step",
        "windows": "padded",
        "prioritization": "rank",
        "rerank_period": 2,
    },
    {
        "batch_size": 2,
        "max_length": 9,
        "windows": "in_episode",
        "new_priority": "max_stored",
        "lockstep": False,
    },
    {
        "batch_size": 3,
        "max_length": 4,
        "lockstep": False,
        "windows": "any",
        "period": 2,
        "prioritization": "lap",
        "stratified": False,
    },
]
LENGTHS = st.runner().flatmap(lambda machine: st.sampled_from(machine.lengths))
ERRORS = st.sampled_from([0.0, 2.0**-130, -1.0, 2.0**127, math.nan, -math.inf]) | st.floats(
    2.0**-20, 2.0**20, width=32
)


class Machine(stateful.RuleBasedStateMachine):
    def __init__(self, build, config, folder):
        super().__init__()
        self.build, self.buffer, self.model, self.folder = build, build(), Model(**config), folder
        self.step_types, self.stacks = [MID] * (config["batch_size"] + 1), {}
        self.saved, self.numbers = None, itertools.count(1)
        # Each length takes seconds to compile, so the variants get fewer.
        self.lengths = [1, 3] if config.keys() & {"prioritization", "normalize"} else [1, 2, 4]
        self.lengths = [config["num_steps"]] if "num_steps" in config else self.lengths
        if config.get("windows") == "transitions":
            self.lengths, self.model.num_steps = [3], 3

    def next_frame(self, lane, event):
        """A reset comes after the frame. Only in TF-Agents' streams does the next tell of it."""
        step_type, number = self.step_types[lane], next(self.numbers)
        ends = step_type != LAST and event in ("end", "limit")
        following = FIRST if step_type == LAST else LAST if ends else MID
        skips = event == "reset" and not self.model.autoreset
        skips |= ends and (
            self.model.autoreset == "same_step" or (number % 5 == 0 and not self.model.autoreset)
        )
        self.step_types[lane] = FIRST if skips else following
        observation = number
        if stack := self.model.frame_stack:
            size, zero = getattr(stack, "size", stack), getattr(stack, "padding", "") == "zero"
            earlier = self.stacks.get(lane, list(range(-size, 0)))
            earlier = [0 if zero else number] * size if step_type == FIRST else earlier
            observation = self.stacks[lane] = [*earlier[1:], number]
        terminal = ends and event == "end"
        if self.model.autoreset:
            return {
                "terminated": terminal,
                "truncated": ends and not terminal,
                "observation": observation,
            }
        return {
            "step_type": step_type,
            "next_step_type": following,
            "discount": float(not terminal),
            "observation": observation,
        }

    @stateful.precondition(lambda self: self.model.windows != "any")
    @stateful.rule(data=st.data())
    def end_episodes(self, data):
        lane = data.draw(st.integers(0, self.model.batch_size - 1))
        self.buffer.end_episodes([lane])
        self.model.end_episodes([lane])
        self.step_types[lane] = data.draw(st.sampled_from([FIRST, MID]))

    def new_frames(self, data, steps, own):
        """Returns the arguments of `add_sequence`, and adds the same to the model."""
        rows, options = list(range(self.model.batch_size)), {}
        if not self.model.lockstep:
            rows = options["environments"] = data.draw(st.permutations([*rows, -1]))[:2]
        events = st.sampled_from(["go"] * 4 + ["end", "limit", "limit", "reset"])
        frames = {i: [self.next_frame(i, data.draw(events)) for _ in range(steps)] for i in rows}
        errors = {i: [data.draw(ERRORS) for _ in range(steps)] for i in rows}
        self.model.add({i: frames[i] for i in rows if i >= 0}, errors if own else None)
        items = {n: np.array([[f[n] for f in frames[i]] for i in rows]) for n in frames[rows[0]][0]}
        return items, np.float32([errors[i] for i in rows]) if own else None, options

    @stateful.rule(data=st.data(), count=st.integers(1, 5), own=st.booleans())
    def add(self, data, count, own):
        for _ in range(count):
            items, priorities, options = self.new_frames(data, 1, own)
            step = {name: values[:, 0] for name, values in items.items()}
            self.buffer.add_batch(step, priorities, **options)

    @stateful.rule(data=st.data(), steps=st.sampled_from([3, 4, 13]))
    def add_sequence(self, data, steps):
        """Chunks have four steps here. NaN stands for frames without a priority."""
        items, priorities, options = self.new_frames(data, steps, own=True)
        self.buffer.add_sequence(items, priorities, **options)

    @stateful.precondition(lambda self: self.model.windows != "any" and not self.model.lockstep)
    @stateful.rule()
    def copy_back_and_forth(self):
        source = copy.deepcopy((self.buffer, self.model))
        for own, other in zip((self.buffer, self.model), source, strict=True):
            own.clear()
            own.copy_from(other)
        self.buffer.continue_episodes()

    @stateful.rule(data=st.data(), errors=st.lists(ERRORS, min_size=4, max_size=4))
    def update(self, data, errors):
        recent = st.integers(min(self.model.frames, default=0) - 2, self.model.next_key)
        keys = [data.draw(recent | st.just(-1)) for _ in errors]
        self.buffer.update_priorities(keys, np.float32(errors))
        self.model.update(keys, errors)

    @stateful.rule(num_steps=LENGTHS)
    def draw(self, num_steps):
        drawable = bool(self.model.masses(num_steps))
        assert bool(self.buffer.can_sample(num_steps)) == drawable
        if self.model.has_frames(num_steps):
            self.model.num_steps = num_steps
        if drawable:
            self.check_draw(*self.buffer.sample(8, num_steps), num_steps)
        else:
            with pytest.raises(tf.errors.InvalidArgumentError):
                self.buffer.sample(8, num_steps)

    @stateful.precondition(
        lambda self: self.model.num_steps in (2, 3) and self.model.masses(self.model.num_steps)
    )
    @stateful.rule()
    def draw_one(self):
        num_steps = self.model.num_steps
        drawn = tf.nest.map_structure(lambda x: x[None], self.buffer.sample(None, num_steps))
        self.check_draw(*drawn, num_steps, batched=False)

    @stateful.precondition(
        lambda self: self.model.windows == "transitions" and self.model.masses(1)
    )
    @stateful.rule(n_step=st.integers(1, 3))
    def draw_transitions(self, n_step):
        """The observation, which is each frame's number, also serves as its reward."""
        options = {"gamma": 0.5, "max_n_step": 3, "reward": "observation"}
        batch, info = self.buffer.sample_transitions(8, n_step, **options)
        keys, expected = info.keys.numpy().tolist(), []
        for steps, following in (self.model.transition(key, n_step) for key in keys):
            numbers = [frame.fields["observation"] for frame in steps]
            after = following.fields["observation"] if following else 0
            total = sum(0.5**k * number for k, number in enumerate(numbers))
            discount = 0 if steps[-1].terminal else 0.5 ** len(steps)
            expected.append([numbers[0], after, total, discount, len(steps)])
        ends = batch.frame["observation"], batch.next_frame["observation"]
        assert np.column_stack([*ends, *batch[2:]]).tolist() == expected
        np.testing.assert_allclose(info.weights, self.model.weights(keys, 1), 1e-4, 1e-37)

    @stateful.rule(num_steps=LENGTHS)
    def ask(self, num_steps):
        assert bool(self.buffer.can_sample(num_steps)) == bool(self.model.masses(num_steps))

    @stateful.rule(alpha=st.sampled_from([0.0, 0.5, 1.0, 2.0]))
    def set_alpha(self, alpha):
        self.buffer.set_alpha(alpha)
        self.model.alpha = alpha

    @stateful.precondition(lambda self: self.model.prioritization == "rank")
    @stateful.rule()
    def rerank(self):
        self.buffer.rerank()
        self.model.rerank()

    @stateful.precondition(lambda self: max(self.model.adds) > self.model.max_length)
    @stateful.rule()
    def clear(self):
        self.buffer.clear()
        self.buffer.continue_episodes()
        self.model.clear()

    @stateful.rule()
    def save_or_restore(self):
        if self.saved is None:
            tf.train.Checkpoint(buffer=self.buffer).write(f"{self.folder}/saved")
            self.saved = copy.deepcopy((self.model, self.step_types, self.stacks))
        else:
            self.buffer = self.build()  # One that is in use would number its keys anew.
            tf.train.Checkpoint(buffer=self.buffer).read(f"{self.folder}/saved").assert_consumed()
            self.buffer.continue_episodes()
            (self.model, self.step_types, self.stacks), self.saved = self.saved, None

    @stateful.invariant()
    def agrees(self):
        model, frames = self.model, self.model.frames
        masses = model.masses(model.num_steps)
        by_slot = np.zeros(model.batch_size * model.max_length)
        for key, mass in masses.items():
            lane = key % model.batch_size
            by_slot[frames[key].id % model.max_length * model.batch_size + lane] = mass
        np.testing.assert_allclose(buffers.leaves(self.buffer), by_slot, rtol=1e-5)

        for lane, own in enumerate(model.rows[:2]):
            assert self.buffer.keys(lane).numpy().tolist() == [frame.key for frame in own]
        keys = [*frames, min(frames, default=0) - 1, *range(model.next_key - 2, model.next_key + 1)]
        keys = np.resize(keys, len(by_slot) + 4)
        expected = [frames[key].priority if key in frames else 0 for key in keys]
        assert buffers.same_bits(self.buffer.priorities(keys), np.float32(expected))
        stored = {n: v.numpy().tolist() for n, v in self.buffer.read(keys)[0].items()}
        for i, key in enumerate(keys):
            assert key not in frames or frames[key].fields == {n: v[i] for n, v in stored.items()}

        assert buffers.declared(self.buffer, "num_drawable") == len(model.allowed(model.num_steps))
        stats = self.buffer.stats()
        assert (stats.frames, stats.drawable_windows) == (len(frames), len(masses))
        assert stats.stale_updates == model.stale
        assert (stats.nonfinite_updates, stats.capped_updates) == (model.nonfinite, model.capped)
        assert float(stats.total_mass) == pytest.approx(sum(masses.values()), rel=1e-5, abs=0)
        if masses:
            self.check_draw(*self.buffer.sample(8, model.num_steps), model.num_steps)

    def check_draw(self, items, info, num_steps, batched=True):
        def padded(values, filler):
            return values + [filler] * (num_steps - len(values))

        keys, allowed = info.keys.numpy().tolist(), self.model.allowed(num_steps)
        probabilities = self.model.probabilities(num_steps)
        np.testing.assert_allclose(info.probabilities, [probabilities[k] for k in keys], rtol=1e-5)
        weights = self.model.weights(keys, num_steps, batched)
        np.testing.assert_allclose(info.weights, weights, rtol=1e-4, atol=1e-37)
        assert info.ids.numpy().tolist() == [padded([f.id for f in allowed[k]], -1) for k in keys]
        for name, values in items.items():
            zero = np.zeros_like(values[0, 0]).tolist()
            expected = [padded([f.fields[name] for f in allowed[k]], zero) for k in keys]
            assert values.numpy().tolist() == expected


@pytest.mark.slow
def test_the_buffer_that_record_builds_agrees_with_the_model(tmp_path, short_blocks):
    check({"batch_size": 3, "max_length": 7, **AS_RECORDED}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("config", OTHERS, ids=lambda c: "-".join(map(str, c.values())))
def test_other_buffers_agree_with_it(config, tmp_path, short_blocks):
    check(config, tmp_path)


def check(config, tmp_path):
    stack = [3] if "frame_stack" in config else []
    spec = {
        **(FLAGS if "autoreset" in config else EPISODIC),
        "observation": tf.TensorSpec(stack, tf.int64),
    }
    build = functools.partial(tfper.PrioritizedReplay, spec, seed=0, **config)
    buffer = build()  # noqa: F841 (It keeps the programs that the machines' buffers share.)
    settings = hypothesis.settings(
        max_examples=12,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(lambda: Machine(build, config, tmp_path), settings=settings)
