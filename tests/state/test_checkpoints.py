import json
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf

import tfper
from tests.support import buffers, resume
from tests.support.buffers import EPISODIC, add, by_item, numbers


def write(folder, buffer):
    return tf.train.Checkpoint(buffer=buffer).write(f"{folder}/saved")


def read(path, buffer):
    return tf.train.Checkpoint(buffer=buffer).read(path)


@pytest.fixture(scope="module")
def blank():
    """Buffers with another seed and epsilon than those of any checkpoint."""
    return resume.build(seed=2, epsilon=0.5)


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(tmp_path, blank):
    saver = buffers.start_python("-m", "tests.support.resume", tmp_path / "run")
    buffers.finish(saver, -signal.SIGKILL)
    blank[1].read(f"{tmp_path}/run").assert_consumed()
    assert resume.future(blank[0]) == json.loads((tmp_path / "run.json").read_text())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"batch_size": 3, "max_length": 2}, "batch_size is 2"),
        ({"max_length": 4}, "max_length is 3"),
        ({"data_spec": {**EPISODIC, "observation": tf.TensorSpec([2])}}, "data_spec"),
        ({"data_spec": {**EPISODIC, "observation": tf.TensorSpec([], tf.float64)}}, "data_spec"),
        ({"windows": "in_episode"}, "windows"),
        ({"prioritization": "rank"}, "prioritization"),
        ({"period": 2}, "period"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, change, cause):
    arguments = {"data_spec": EPISODIC, "batch_size": 2, "max_length": 3}
    path = write(tmp_path, tfper.PrioritizedReplay(**arguments))
    other = tfper.PrioritizedReplay(**arguments | change)
    before = buffers.state(other)
    with pytest.raises(ValueError, match=cause):
        read(path, other)
    assert buffers.state(other) == before


def test_beta_is_not_saved_and_a_late_buffer_is_restored(tmp_path):
    path = write(tmp_path, add(numbers(2, beta=tf.Variable(0.5)), [1, 4]))
    late = tf.train.Checkpoint()
    status = late.read(path)
    late.buffer = numbers(2, alpha=0, beta=tf.Variable(1.0), normalize="buffer")
    status.assert_consumed()
    assert by_item(late.buffer, "weights") == pytest.approx({0: 1, 1: 0.25})


def test_it_is_saved_from_a_graph(tmp_path):
    saver, twin = tf.train.Checkpoint(buffer=add(numbers(8), [1, 3])), numbers(8)
    tf.function(lambda: saver.write(f"{tmp_path}/saved"))()
    read(f"{tmp_path}/saved", twin)
    assert by_item(twin) == {0: 0.25, 1: 0.75}


def test_an_add_during_a_save_is_refused_on_restore(tmp_path, monkeypatch):
    buffer, twin = add(numbers(8), [1]), numbers(8)
    run = buffer._placement.run

    def add_before_the_last_read(program, **arguments):
        if arguments.get("names"):
            add(buffer, [1])
        return run(program, **arguments)

    monkeypatch.setattr(buffer._placement, "run", add_before_the_last_read)
    with pytest.warns(RuntimeWarning, match="Pause all writers"):
        path = write(tmp_path, buffer)
    with pytest.raises(ValueError, match="while this checkpoint was being saved"):
        read(path, twin)
    assert twin.num_frames() == 0


@pytest.mark.parametrize("adding", [True, False])
def test_a_save_beside_a_writer_is_consistent_or_refused(tmp_path, adding):
    buffer, twin, stop = add(numbers(8), range(1, 9)), numbers(8), threading.Event()

    def keep_writing():
        number = 8
        while not stop.wait(0.001):
            if adding:
                add(buffer, [number + 1], start=number)
            else:
                buffer.update_priorities(np.arange(8), np.full(8, number))
            number += 1

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        for _ in range(30):
            try:
                read(write(tmp_path, buffer), twin)
            except ValueError as error:
                assert adding and "being saved" in str(error)
                continue
            items, info = twin.sample(64)
            assert buffers.same_bits(items, info.keys)
            assert twin.stats().max_priority.numpy() == buffers.variable(
                twin, "max_seen"
            ).numpy().view(np.float32)
    finally:
        stop.set()
        writer.join()
