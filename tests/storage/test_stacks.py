import ale_py
import numpy as np
import pytest
import tensorflow as tf
from ale_py import roms

import tfper
from tests.support import buffers
from tests.support.buffers import EPISODIC, FIRST, MID, InMode


def frame(stack, step_type=MID):
    fields = {"step_type": [step_type], "next_step_type": [MID], "discount": [1]}
    arrays = {n: np.array(v, EPISODIC[n].dtype.as_numpy_dtype) for n, v in fields.items()}
    return {**arrays, "observation": np.uint8([stack])}


def stacking(shape, max_length):
    spec = {**EPISODIC, "observation": tf.TensorSpec(shape, tf.uint8)}
    return tfper.PrioritizedReplay(spec, 1, max_length, frame_stack=shape[-1], seed=0)


@pytest.mark.slow
def test_pong_comes_back_bit_for_bit_in_a_quarter_of_the_memory():
    pong = ale_py.ALEInterface()
    pong.setInt("random_seed", 0)
    pong.loadROM(roms.get_rom_path("pong"))
    buffer, stacks = stacking([84, 84, 4], 200), []
    for time in range(330):
        for _ in range(4):
            pong.act(2 + time // 5 % 2)
        image = pong.getScreenGrayscale()[26:194:2, np.linspace(0, 159, 84, dtype=int), None]
        first = time % 97 == 0
        stacks.append(
            np.concatenate([image.repeat(3, -1) if first else stacks[-1][..., 1:], image], -1)
        )
        buffer.add_batch(frame(stacks[-1], FIRST if first else MID))
    items, info = buffer.sample(512, 2)
    assert np.unique(info.ids).tolist() == list(range(130, 330))
    assert len({stack.tobytes() for stack in stacks[130:]}) > 50
    assert buffers.same_bits(items["observation"], np.stack(stacks)[info.ids])
    assert int(buffer.stats().bytes_held) < 1.05 * 200 * 84 * 84


@pytest.mark.parametrize(("stack", "step_type"), [([9, 3, 4], MID), ([2, 3, 4], FIRST)])
def test_an_observation_that_is_no_stack_is_noticed(mode, stack, step_type):
    buffer = stacking([3], 4)
    caller = InMode(mode, buffer)
    caller.add_batch(frame([1, 2, 3]))
    before = buffers.state(buffer)
    if mode == "xla":
        caller.add_batch(frame(stack, step_type))
        assert buffer.stats().broken_stacks == 1
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="frame_stack=3"):
            caller.add_batch(frame(stack, step_type))
        assert buffers.state(buffer) == before
