"""Every transition that can be drawn really happened, and only a break explains a missing one."""

import contextlib
import copy
import pickle
import threading
from unittest import mock

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tfper
from tests.support.sources import Counting, Logging, drawn_steps
from tfper._episodes import flags

EVENTS = "reset", "error", "interrupt", "flush", "save", "restore", "clear", "copy", "second"
EVENTS += "by_hand", "compiled", "load", "observer", "thread", "end_in_thread"


class Failing(gym.Wrapper):
    """After it has taken the step, it raises `error` or lets another thread run `meanwhile`."""

    error = meanwhile = None

    def step(self, action):
        results, error, self.error = self.env.step(action), self.error, None
        if self.meanwhile:
            in_thread(vars(self).pop("meanwhile"))
        if error:
            raise error
        return results


def in_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


class Run:
    """Plays through `record`, and keeps the steps that `may` be drawn, and those that `must`."""

    def __init__(self, mode, chunk, stacks, random, path):
        self.mode, self.chunk, self.stacks, self.random, self.path = (
            mode,
            chunk,
            stacks,
            random,
            path,
        )
        self.may, self.must, self.newest, self.saved, self.made = set(), set(), {}, None, 0
        self.start(max_length=256, frame_stack=tfper.FrameStack(3, axis=0) if stacks else None)

    def start(self, **arguments):
        def make():
            self.made += 1
            env = Logging(Counting(self.made))
            return gym.wrappers.FrameStackObservation(env, 3) if self.stacks else env

        env = SyncVectorEnv([make] * 2, autoreset_mode=self.mode) if self.mode else make()
        self.env = tfper.record(wrapped(env), chunk=self.chunk, **arguments)
        self.is_lost = False
        self.env.reset()

    def take_logs(self, is_excused):
        for row, env in enumerate(getattr(self.env.unwrapped, "envs", [self.env])):
            while log := env.get_wrapper_attr("log"):
                self.may.add(step := log.pop(0))
                self.newest[row] = step
                if not is_excused:
                    self.must.add(step)

    def break_off(self):
        """The newest steps have not yet had their next observations stored."""
        self.must -= {*self.newest.values()}

    def step(self):
        action = self.random.integers(3, size=2 if self.mode else None)
        try:
            _, _, terminated, truncated, _ = self.env.step(action)
        finally:
            self.take_logs(self.is_lost)
        self.is_lost, ends = False, np.logical_or(terminated, truncated)
        if self.mode in (None, AutoresetMode.DISABLED) and ends.any():
            self.env.reset(options={"reset_mask": ends} if self.mode else None)

    def lose_a_step(self, error):
        self.break_off()
        self.env.env.error, self.is_lost = error, True
        with pytest.raises(error):
            self.step()
        if self.mode is AutoresetMode.DISABLED:  # Some environment may need it.
            self.reset(np.ones(2, bool))

    def reset(self, mask=None):
        mask = self.random.permutation([True, False]) if mask is None else mask
        self.env.reset(options={"reset_mask": mask} if self.mode else None)
        self.is_lost &= bool(self.mode) and not mask.all()

    def error(self):
        self.lose_a_step(ZeroDivisionError)

    def interrupt(self):
        """It comes in the environment, or else just before or after a chunk is added."""
        if self.chunk == 1 or (when := self.random.integers(3)) == 2:
            return self.lose_a_step(KeyboardInterrupt)

        def interrupt(*arguments):
            if when:
                add(*arguments)
            raise KeyboardInterrupt

        add = (adder := self.env.replay._core.adder).add_chunk
        with (
            mock.patch.object(adder, "add_chunk", interrupt),
            contextlib.suppress(KeyboardInterrupt),
        ):
            self.env.flush()

    def others(self, count):
        """Returns the frames of an episode that some other sender begins in environment 0."""
        self.env.flush(), self.break_off()
        self.made += 1
        numbers = 1000 * self.made + np.arange(count)
        self.may |= (steps := {(n, 0, 0, n + 1) for n in numbers[:-1].tolist()})
        self.must |= steps
        images = np.maximum(numbers[:, None] + [-2, -1, 0], numbers[0])[..., None]
        zeros, no = numbers * 0, numbers < 0
        observations = np.float32(images if self.stacks else images[:, -1])
        return {
            "observation": observations,
            "action": zeros,
            "reward": np.float32(zeros),
            "terminated": no,
            "truncated": no,
        }

    def by_hand(self, compile=lambda function: function):
        replay, frames = self.env.replay, self.others(3)
        if not replay._sink._newest_flags(self.env._recorder.sender.chunk)[0] & flags.FROM_SOURCE:
            replay.end_episodes([0])  # All adds by hand are one sender's.
        add = compile(lambda x: replay.add_batch(x, environments=[0]))
        for time in range(3):
            add({name: x[time : time + 1] for name, x in frames.items()})

    def compiled(self):
        self.by_hand(tf.function(jit_compile=True))

    def load(self):
        frames = self.others(3)
        arrays = {
            "observations": frames["observation"][:-1],
            "next_observations": frames["observation"][1:],
        }
        arrays |= {"actions": [0, 0], "rewards": [0.0, 0.0]}
        tfper.from_d4rl(arrays, replay=self.env.replay)

    def observer(self):
        """It is dropped while its steps wait."""
        frames, observer = (
            self.others(3),
            tfper.PyObserver(self.env.replay, chunk=4, environments=[0]),
        )
        observer.reset()
        for time in range(3):
            observer({name: x[time] for name, x in frames.items()})
        del observer
        self.save()

    def thread(self):
        self.env.env.meanwhile = self.env.flush
        self.step()

    def end_in_thread(self):
        self.break_off()
        in_thread(self.env.replay.end_episodes)

    def flush(self):
        self.env.flush()
        drawn = drawn_steps(self.env.replay)
        assert self.must - {*self.newest.values()} <= drawn <= self.may
        assert self.env.replay.stats().drawable_windows == len(drawn)  # None has come twice.
        if self.stacks and drawn:
            batch, _ = self.env.replay.sample_transitions(1024, gamma=1)
            assert {*np.diff(batch.frame["observation"][..., 0]).ravel()} <= {0, 1}

    def save(self):
        tf.train.Checkpoint(buffer=self.env.replay).write(self.path)
        self.saved = {*self.may}, self.must - {*self.newest.values()}

    def restore(self):
        if self.saved:
            tf.train.Checkpoint(buffer=self.env.replay).read(self.path)
            self.may, self.must = map(set, self.saved)

    def clear(self):
        self.env.replay.clear()
        self.may, self.must = set(), set()

    def copy(self):
        old, by_pickle = self.env, self.random.random() < 0.5
        self.env = pickle.loads(cloudpickle.dumps(old)) if by_pickle else copy.deepcopy(old)
        old.reset(), old.close()

    def second(self):
        old = self.env
        self.break_off()
        self.start(replay=old.replay)
        with pytest.raises(RuntimeError, match="A later record has taken over"):
            old.step(old.action_space.sample())
        old.close()


class FailingVector(gym.vector.VectorWrapper):
    error, meanwhile, step = None, None, Failing.step


def wrapped(env):
    return (Failing if isinstance(env, gym.Env) else FailingVector)(env)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("chunk", [1, 6])
@pytest.mark.parametrize("stacks", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.variants
@pytest.mark.slow
def test_the_law_against_a_log(mode, chunk, stacks, tmp_path):
    random = np.random.default_rng([chunk, stacks, [None, *AutoresetMode].index(mode)])
    run = Run(mode, chunk, stacks, random, f"{tmp_path}/saved")
    most = 0
    for event in random.permutation(EVENTS * 4):
        for _ in range(random.choice([0, 1, 2, 7])):
            run.step()
        getattr(run, event)()
        most = max(most, len(run.must))
        if random.random() < 0.5:
            run.flush()
    run.env.close()
    assert run.must <= drawn_steps(run.env.replay) <= run.may and most > 10
