"""The buffer as a Python object."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import tfper
from tests.support import buffers
from tests.support.buffers import NUMBER, add, by_item, numbers

KINDS = ["PrioritizedReplay", "TFPrioritizedReplayBuffer"]


def test_repr_shows_size_fill_memory_fields_and_changed_options():
    spec = {**buffers.FLAGS, "pixels": tf.TensorSpec([1024], tf.uint8)}
    buffer = tfper.PrioritizedReplay(spec, 2, 1000, autoreset="next_step", epsilon=1e-6, alpha=0.7)
    buffer.add_batch({n: np.zeros([2, *s.shape], s.dtype.as_numpy_dtype) for n, s in spec.items()})
    buffer.beta = 0.5
    assert repr(buffer) == (
        "<PrioritizedReplay: 2 of 2,000 frames, 2.1 MB\n"
        "  options: batch_size=2, max_length=1000, alpha=0.7, beta=0.5, autoreset='next_step'\n"
        "  fields: pixels: uint8[1024], terminated: bool[], truncated: bool[]>"
    )
    assert b": 2,000 frames" in tf.function(lambda: repr(buffer), autograph=False)().numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_length_truth_and_sizes(kind):
    buffer = getattr(tfper, kind)({"x": NUMBER}, 2, 3)
    assert len(buffer) == 0 and buffer
    buffer.add_batch({"x": [1, 2]})
    assert (len(buffer), buffer.batch_size, buffer.max_length, buffer.capacity) == (2, 2, 3, 6)
    assert buffer.data_spec == {"x": NUMBER}
    assert tf.is_tensor(buffer.capacity) == (kind != "PrioritizedReplay")
    with pytest.raises(TypeError, match="num_frames"):
        tf.function(lambda: len(buffer), autograph=False)()
    sampler = numbers(8, samplers={"model": {}}).samplers["model"]
    for target, name in (buffer, "max_length"), (buffer, "epsilon"), (sampler, "windows"):
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(target, name, 1)
    assert buffer.max_length == 3


@pytest.mark.parametrize("beta", [0.5, lambda: tf.constant(0.5)])
def test_assigned_exponents_reach_functions_already_traced(mode, beta):
    buffer = add(numbers(8, beta=beta), [1, 4])
    traced = buffers.InMode(mode, buffer)
    assert (buffer.alpha, buffer.beta) == (1, 0.5)
    assert by_item(traced, "weights") == pytest.approx({0: 1, 1: 0.5})
    buffer.beta = 1
    assert by_item(traced, "weights") == pytest.approx({0: 1, 1: 0.25})
    buffer.alpha = 0.5
    assert by_item(traced) == pytest.approx({0: 1 / 3, 1: 2 / 3})
    buffers.run_in(mode, lambda: setattr(buffer, "beta", buffer.beta * 0.3))()
    assert (buffer.alpha, buffer.beta) == (0.5, 0.3)


def test_an_assigned_beta_is_copied_and_outlasts_a_clear_and_a_restore(tmp_path):
    buffer = numbers(8, samplers={"model": {}})
    checkpoint = tf.train.Checkpoint(buffer=buffer)
    path = checkpoint.write(f"{tmp_path}/saved")
    buffer.beta, buffer.samplers["model"].beta = 0.9, 0
    buffer.clear(), checkpoint.read(path).assert_consumed()
    for each in buffer, copy.deepcopy(buffer):
        assert (each.beta, each.samplers["model"].beta) == (0.9, 0)


def test_a_checkpoint_holds_an_assigned_beta(tmp_path):
    saved, restored = (numbers(8, beta=0.4, samplers={"model": {"beta": 0.4}}) for _ in range(2))
    saved.beta, saved.samplers["model"].beta, restored.beta = 0.9, 0, 0.7
    path = tf.train.Checkpoint(buffer=saved).write(f"{tmp_path}/saved")
    tf.train.Checkpoint(buffer=restored).read(path).assert_consumed()
    assert (restored.beta, restored.samplers["model"].beta) == (0.9, 0)


@pytest.mark.parametrize("kind", ["variable", "callable", "method"])
def test_the_schedule_of_beta_can_be_assigned_again(kind):
    variable = tf.Variable(0.5)
    schedule = {"variable": variable, "callable": lambda: variable, "method": variable.read_value}
    buffer = add(numbers(8, beta=schedule[kind]), [1, 4])
    traced = buffers.InMode("graph", buffer)
    buffer.beta = 1
    assert by_item(traced, "weights") == pytest.approx({0: 1, 1: 0.25})
    buffer.beta = variable.read_value if kind == "method" else schedule[kind]
    assert by_item(traced, "weights") == pytest.approx({0: 1, 1: 0.5})


def test_an_assigned_beta_leaves_the_weights_of_lap_at_1():
    buffer = add(numbers(8, prioritization="lap"), [1, 4])
    buffer.beta = 1
    assert by_item(buffer, "weights") == {0: 1, 1: 1}


@pytest.mark.parametrize("value", [-1, np.nan, "1", lambda: 1.0])
@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_a_bad_exponent_is_refused(name, value):
    buffer = numbers(8)
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(buffer, name, value)
    assert (buffer.alpha, buffer.beta) == (1, 1)


def test_a_dataset_follows_the_priorities():
    buffer = add(numbers(8), [1] * 8)
    batches = iter(buffer.as_dataset(8))
    items, info = next(batches)
    assert sorted(items.numpy()) == list(range(8)) != items.numpy().tolist()
    assert (items.numpy() == info.keys.numpy()).all()
    buffer.update_priorities(range(8), np.eye(8)[5])
    assert next(batches)[0].numpy().tolist() == [5] * 8
    assert buffer.as_dataset(4, 2).element_spec[0].shape == [4, 2]
    with pytest.raises(ValueError, match="lists"):
        tfper.PrioritizedReplay({"pair": [NUMBER, NUMBER]}, 1, 8).as_dataset(4)


def test_stats_print_as_a_short_table():
    lines = [line.split() for line in str(add(numbers(8), [1, 3]).stats()).splitlines()]
    assert [name for name, _ in lines] == list(numbers(8).stats()._fields)
    assert [value for _, value in lines[:5]] == ["2", "2", "4", "3", "1.6"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_space_as_data_spec_points_to_record(kind):
    box = gym.spaces.Box(0, 1, [2])
    for spec in box, gym.spaces.Dict(a=box), gym.spaces.Tuple([box]), {"observation": box}:
        with pytest.raises(TypeError, match=r"tfper\.record"):
            getattr(tfper, kind)(spec, 1, 8)
