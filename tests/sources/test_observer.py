import contextlib
import itertools
import os

import numpy as np
import pytest
import tensorflow as tf

import tfper
from tests.support import buffers
from tests.support.buffers import FLAGS, numbers
from tests.support.sources import Counting

COUNTED = {**FLAGS, "observation": buffers.NUMBER}


def test_it_copies_steps_and_adds_them_by_the_chunk():
    buffer, step = numbers(16, environments=2), np.zeros(2, np.int32)
    with tfper.PyObserver(buffer, lambda step: step + 0.5, chunk=4) as observer:
        for time in range(6):
            step[:] = time, 10 + time  # Environments reuse their arrays.
            observer(step)
            assert buffer.num_frames() == (8 if time >= 3 else 0)
    assert buffer.read(buffer.keys(1))[0].numpy().tolist() == list(range(10, 16))
    assert buffer.priorities(buffer.keys(0)).numpy().tolist() == [t + 0.5 for t in range(6)]
    observer.close()
    assert buffer.num_frames() == 12


@pytest.mark.parametrize("chunk", [1, 4])
def test_reset_flushes_and_ends_its_own_episodes(chunk):
    buffer = tfper.PrioritizedReplay(FLAGS, 2, 8, autoreset="same_step", lockstep=False)
    observers = [tfper.PyObserver(buffer, chunk=chunk, environments=[i]) for i in range(2)]
    for call in "reset", "flush":
        for observer in observers * 2:
            observer({"terminated": False, "truncated": False})
        observers[0].flush(), getattr(observers[1], call)()
    assert set(buffer.sample(64, 2)[1].keys.numpy()) == {0, 2, 4, 1, 5}


def test_a_bad_step_is_refused_at_once_and_leaves_the_others_waiting():
    buffer = numbers(16, environments=2)
    observer = tfper.PyObserver(buffer, lambda step: [1, 1] if step[0] else [1], chunk=4)
    for step, error, words in [
        ([1], ValueError, "batch axis of 2"),
        ([0.0, 1.5], TypeError, "has dtype float64"),
        ([0, 1], ValueError, "priority_fn returned"),
    ]:
        observer([1, 2])
        with pytest.raises(error, match=words):
            observer(step)
    observer.reset()
    assert buffer.read(buffer.keys(1))[0].numpy().tolist() == [2, 2, 2]
    for options, words in ({"chunk": 0}, "chunk"), ({"environments": [0]}, "lockstep=False"):
        with pytest.raises(ValueError, match=words):
            tfper.PyObserver(buffer, **options)


def stream_of(buffer, chunk, steps=12):
    """Feeds the observations 1, 2, ..., as a loop would that goes on after each error."""
    with tfper.PyObserver(buffer, chunk=chunk) as observer:
        for number in range(1, steps + 1):
            with contextlib.suppress(KeyboardInterrupt, RuntimeError):
                observer({"observation": number, "terminated": False, "truncated": False})
    return pairs(buffer)


@pytest.mark.parametrize(
    ("chunk", "error", "added", "lost"),
    [
        (4, KeyboardInterrupt, 0, []),
        (4, KeyboardInterrupt, 2, []),
        (4, KeyboardInterrupt, 4, []),
        (4, RuntimeError, 0, [5, 6, 7, 8]),
        (1, KeyboardInterrupt, 0, [2]),
    ],
)
def test_a_failed_add_loses_no_step_or_breaks_the_stream(chunk, error, added, lost, monkeypatch):
    """The second add fails, after it has added some of its steps."""
    buffer, calls = counted(), itertools.count()
    add = buffer._core.adder.add_chunk

    def fail_once(environments, counts, *rest):
        if next(calls) != 1:
            return add(environments, counts, *rest)
        if added:
            add(environments, np.int32([added]), *rest)
        raise error

    monkeypatch.setattr(buffer._core.adder, "add_chunk", fail_once)
    assert stream_of(buffer, chunk) == {
        (i, i + 1) for i in range(1, 12) if not {i, i + 1} & {*lost}
    }
    assert buffer.num_frames() == 12 - len(lost)


@pytest.mark.parametrize("chunk", [1, 4])
def test_priorities_are_checked_alike_with_and_without_chunks(chunk):
    buffer, given = numbers(16, environments=2), []
    with tfper.PyObserver(buffer, lambda _: given.pop(), chunk) as observer:
        for wrong in ["1", "2"], [1j, 2], [None, 1]:
            given.append(wrong)
            with pytest.raises(TypeError, match="priority_fn must return real numbers"):
                observer([0, 0])
        for right in [3, -2], None, [True, False]:
            given.append(right)
            observer([0, 0])
    assert buffer.priorities(range(8)).numpy().tolist() == [3, 2, 3, 3, 1, 0, 0, 0]
    assert buffer.stats().nonfinite_updates == 0


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_step_lost_to_an_error_is_a_break(chunk):
    def priority(step):
        return 1 / (step["observation"] != 3)

    buffer = counted()
    with tfper.PyObserver(buffer, priority, chunk) as observer:
        for number in range(7):
            with contextlib.suppress(ZeroDivisionError):
                feed(observer, number)
    assert pairs(buffer) == {(0, 1), (1, 2), (4, 5), (5, 6)}


def counted():
    return tfper.PrioritizedReplay(COUNTED, 1, 16, autoreset="next_step")


def feed(observer, *numbers):
    for number in numbers:
        observer({"observation": number, "terminated": False, "truncated": False})
    return observer


def pairs(buffer):
    return {tuple(pair) for pair in buffer.sample(64, 2)[0]["observation"].numpy().tolist()}


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_restore_is_a_break_for_an_observer_old_or_new(chunk, tmp_path):
    observer = feed(tfper.PyObserver(buffer := counted(), chunk=chunk), 0, 1, 2)
    observer.flush()
    path = tf.train.Checkpoint(buffer=buffer).write(f"{tmp_path}/saved")
    feed(observer, *range(3, 13))
    restarted = counted()
    for target in buffer, restarted:
        tf.train.Checkpoint(buffer=target).read(path)
        observer = observer if target is buffer else tfper.PyObserver(target, chunk=chunk)
        feed(observer, 13, 14).close()
        assert pairs(target) == {(0, 1), (1, 2), (13, 14)}


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_clear_drops_the_steps_that_wait(chunk, mode):
    observer = feed(tfper.PyObserver(buffer := counted(), chunk=chunk), 0)
    clear = buffers.run_in(mode, buffer.clear)
    for start in 10, 20:
        feed(observer, *range(start - 6, start))
        clear()
        feed(observer, start, start + 1).flush()
        assert pairs(buffer) == {(start, start + 1)}


def test_an_observer_continues_only_one_that_is_closed_or_gone():
    buffer = counted()
    feed(first := tfper.PyObserver(buffer), 0).close()
    feed(tfper.PyObserver(buffer), 1)
    third = feed(tfper.PyObserver(buffer), 2)
    feed(first, 100, 101), feed(third, 3, 4)
    assert pairs(buffer) == {(0, 1), (1, 2), (100, 101), (3, 4)}


def test_end_episodes_and_copy_from_come_after_the_steps_that_wait():
    other, observer = counted(), feed(tfper.PyObserver(buffer := counted(), chunk=4), 0, 1)
    feed(tfper.PyObserver(other), 50, 51)
    buffer.end_episodes()
    feed(observer, 10, 11), buffer.copy_from(other)
    feed(observer, 12, 13).close()
    assert pairs(buffer) == {(0, 1), (10, 11), (50, 51), (12, 13)}


@pytest.mark.parametrize("chunk", [1, 4])
@pytest.mark.slow
def test_it_takes_final_observations(chunk):
    options = {"autoreset": "same_step", "final_observations": True}
    buffer = tfper.PrioritizedReplay(COUNTED, 1, 16, **options)
    with tfper.PyObserver(buffer, chunk=chunk) as observer:
        for number in 0, 1, 10, 11, 20:
            step = {"observation": number, "terminated": False, "truncated": number % 10 == 1}
            observer(step, final_observations=number + 1 if number != 10 else None)
    assert pairs(buffer) == {(0, 1), (1, 2), (10, 11), (11, 12)}


def test_a_forked_child_can_add_in_no_way(monkeypatch):
    buffer, parent = numbers(16, environments=2), os.getpid()
    observer, env = tfper.PyObserver(buffer, chunk=4), tfper.record(Counting(), 8, chunk=4)
    arrays = {"observations": np.zeros((2, 1)), "actions": [0, 0], "rewards": [0, 0]}
    env.reset()
    monkeypatch.setattr(os, "getpid", lambda: parent + 1)
    for add in [
        lambda: buffer.add_batch([0, 0]),
        lambda: buffer.add_sequence([[0], [0]]),
        lambda: buffer.copy_from(numbers(16, environments=2)),
        lambda: observer([0, 0]),
        lambda: env.step(0),
        lambda: tfper.from_d4rl(arrays, replay=env.replay, episode_length=2),
    ]:
        with pytest.raises(RuntimeError, match="was forked"):
            add()
