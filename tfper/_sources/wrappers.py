"""The Gymnasium wrappers behind `record`. They tell a `Recorder` what each call has done."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from tfper._actors.writer import Writer
from tfper._buffer.replay import PrioritizedReplay
from tfper._inputs import Fields
from tfper._sources.recorder import Info, Mask, Recorder
from tfper._types import Nest, TensorLike

_MOST_ENDS_IN_A_ROW = 4
"""Play may go on after a lost life, and the very next step may end it again."""


class Destination(NamedTuple):
    """Where the steps of an environment go, and in which form."""

    buffer: PrioritizedReplay | Writer
    recorder: Recorder
    spec: dict[str, Nest]
    extras: set[str]
    """The fields whose values the user passes to each `step`."""


def wrap(env: gym.Env | VectorEnv, destination: Destination) -> "RecordEnv | RecordVectorEnv":
    if isinstance(env, VectorEnv):
        return RecordVectorEnv(env, destination)
    return RecordEnv(env, destination)


class _Recording:
    """What both wrappers share. A subclass says what a step has done, in `_record_step`."""

    env: Any
    _has_ended: Any
    """Whether the last step of each environment was an end."""
    _record_step: Callable[[dict[str, Nest], Nest, Info], None]
    """Takes all fields of a step's frames but the observations, and then what followed it."""
    _record_reset: Callable[[Nest, Info, np.ndarray | None], None]
    """Takes what a reset gave, and a mask of the environments or None for all."""

    def __init__(self, env: gym.Env | VectorEnv, destination: Destination) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._has_ended = np.zeros(env.num_envs, bool) if isinstance(env, VectorEnv) else False
        self._ends_in_a_row: np.ndarray | int = np.zeros(np.shape(self._has_ended), np.int64)
        self.replay = cast(PrioritizedReplay, destination.buffer)
        """The buffer that takes the steps. In an actor, it is the writer that `record` got."""
        self.is_first: Mask = np.logical_not(self._has_ended)
        """Whether a reset gave each of the observations that were last returned."""
        self._recorder = destination.recorder
        self._extras = destination.extras
        self._action = Fields(destination.spec["action"], "action")
        self._was_reset = False
        self._reward_shape = (*np.shape(self._has_ended), *destination.spec["reward"].shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Box2D, MuJoCo and ALE are copied as new environments, which are not in mid-episode."""
        vars(self).update(state)
        envs = getattr(self.env.unwrapped, "envs", [self.env])
        if any(isinstance(env.unwrapped, gym.utils.EzPickle) for env in envs):
            self._recorder.end_all()
            self._lose_track()

    def step(
        self, action: Nest, extras: dict[str, Nest] | None = None
    ) -> tuple[Nest, Any, Any, Any, dict[str, Any]]:
        """Steps the environment. `extras` has the values of the fields in `extra_spec`."""
        if not self._was_reset:
            raise gym.error.ResetNeeded("Call reset on the wrapper that record returned first.")
        extras = extras or {}
        if extras.keys() != self._extras:
            raise ValueError(
                f"extras has the fields {sorted(extras)}, but extra_spec has "
                f"{sorted(self._extras)}. Pass each of those to every step."
            )
        step = {"action": self._copy(action), **extras}
        self._recorder.prepare()
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            step["reward"] = _to_rewards(reward, self._reward_shape)
            step["terminated"] = np.asarray(terminated, bool)
            step["truncated"] = np.asarray(truncated, bool)
            self._recorder.sender.run_locked(self._record_step, step, observation, info)
        except BaseException:
            self._lose_track()
            raise
        self._recorder.flush_if_full()
        return observation, reward, terminated, truncated, info

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Nest, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # A vector environment takes it out of `options`.
        self._recorder.prepare()
        try:
            observation, info = self.env.reset(seed=seed, options=options)
            self._recorder.sender.run_locked(self._record_reset, observation, info, mask)
        except BaseException:
            self._lose_track()
            raise
        self._was_reset = True
        self._recorder.flush_if_full()
        return observation, info

    def flush(self) -> None:
        """Adds the steps that wait for their chunk to fill. A save or an export does so too."""
        self._recorder.sender.flush()

    def close(self, **keywords: Any) -> None:
        """Stores the latest observations, flushes, and closes the environment."""
        try:
            self._recorder.end_all()
        finally:
            self.env.close(**keywords)

    def _count_ends(self, ends: Mask) -> None:
        """Raises if an environment is stepped again and again after its end, without a reset."""
        self._ends_in_a_row = (self._ends_in_a_row + 1) * ends
        if np.any(self._ends_in_a_row > _MOST_ENDS_IN_A_ROW):
            raise gym.error.ResetNeeded(
                "Step after step has ended the episode, so env needs a reset. Call reset after "
                "each end, or use gymnasium.make_vec or the wrapper Autoreset, which do that."
            )

    def _lose_track(self) -> None:
        """After an error, it is unknown what the environments have done, and whether they reset."""
        self._recorder.known = False
        self._has_ended = np.zeros_like(self._has_ended)
        self._recorder.sender.break_off()

    def _copy(self, action: Nest) -> Nest:
        """Returns the action as new arrays, since an environment may change it in place."""
        fields = self._action
        if fields.paths == [()]:
            return _to_array(action, fields.specs[0])
        return fields.unflatten(list(map(_to_array, fields.leaves(action), fields.specs)))


def _to_rewards(rewards: TensorLike, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an array. One small float becomes float32 at once, which spares it a slower check."""
    is_small = isinstance(rewards, float) and abs(rewards) < 1e38
    is_single = is_small or getattr(rewards, "dtype", None) == np.float32
    rewards = np.asarray(rewards, np.float32 if is_single else np.float64)
    if rewards.shape not in (shape, (*shape, 1)) and (*rewards.shape, 1) != shape:
        raise ValueError(f"env's reward has shape {rewards.shape}, not {shape}. Pass reward_spec.")
    return rewards if rewards.shape == shape else rewards.reshape(shape)


def _to_array(action: TensorLike, spec: tf.TensorSpec) -> np.ndarray:
    array = np.array(action)
    return array.astype(spec.dtype.as_numpy_dtype) if array.dtype == bool else array


class RecordEnv(_Recording, gym.Wrapper):
    """Records a single environment."""

    def __init__(self, env: gym.Env, destination: Destination) -> None:
        super().__init__(env, destination)
        while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.Autoreset):
            env = env.env
        self._resets_itself = isinstance(env, gym.wrappers.Autoreset)

    @property
    def spec(self) -> gym.envs.registration.EnvSpec | None:  # type: ignore[override]
        """It leaves this wrapper out, so that `gym.make` and Minari can build the environment."""
        return self.env.spec

    def _record_step(self, step: dict[str, Nest], observation: Nest, info: Info) -> None:
        recorder = self._recorder
        if self._resets_itself and self._has_ended:
            self._record_reset(observation, info, None)
            return
        self._has_ended = bool(step["terminated"] or step["truncated"])
        self.is_first = False
        if self._has_ended or self._ends_in_a_row:
            self._count_ends(self._has_ended)
        recorder.add_steps(step)
        recorder.observe(observation, info)
        if step["truncated"]:  # It is usable only with its last observation.
            recorder.end_episodes()
        elif self._has_ended:  # Play may go on after a terminal.
            recorder.break_before_next(True)

    def _record_reset(self, observation: Nest, info: Info, mask: np.ndarray | None) -> None:
        self._recorder.end_episodes()
        self._recorder.observe(observation, info)
        self._has_ended = False
        self.is_first = True
        self._ends_in_a_row = 0


class RecordVectorEnv(_Recording, VectorWrapper):
    """Records a vector environment."""

    def __init__(self, env: VectorEnv, destination: Destination) -> None:
        super().__init__(env, destination)
        inner = env.unwrapped
        # Environments may share one `metadata`, so an attribute of their own comes first.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError('env does not say how it resets. Set env.metadata["autoreset_mode"].')
        self._mode = AutoresetMode(mode)
        self._is_ale = hasattr(inner, "ale")
        if self._is_ale and self._mode is AutoresetMode.SAME_STEP and self._recorder.info:
            raise ValueError(
                "info_spec needs the info of each last observation, which ale-py does not give in "
                'same-step mode. Build env with autoreset_mode="NextStep".'
            )
        # Without shared memory, an AsyncVectorEnv resets after an end even if `reset` came between.
        self._resets_again = getattr(inner, "shared_memory", True) is False
        self._obeys_mask = self._is_ale or isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._game_starts: np.ndarray | None = None

    def _record_step(self, step: dict[str, Nest], observation: Nest, info: Info) -> None:
        recorder = self._recorder
        ends = step["terminated"] | step["truncated"]
        if self._mode is AutoresetMode.DISABLED:
            self._count_ends(ends)
        is_next_step = self._mode is AutoresetMode.NEXT_STEP
        if is_next_step:
            was_reset = self._has_ended
        else:
            was_reset = ends if self._mode is AutoresetMode.SAME_STEP else np.zeros_like(ends)
        if self._is_ale:
            was_reset = was_reset & self._starts_game(info)
        self._has_ended = ends
        self.is_first = was_reset

        if not np.count_nonzero(was_reset):
            recorder.add_steps(step)
        elif is_next_step:  # Those environments have only been reset, and have taken no step.
            recorder.end_episodes(was_reset)
            recorder.add_steps(step, ~was_reset)
        else:  # They have taken their last step, and have then been reset.
            recorder.add_steps(step)
            recorder.observe_finals(_of_each(info, "final_obs"), info, was_reset)
            recorder.end_episodes(was_reset)
        recorder.observe(observation, info)
        if np.count_nonzero(ends):
            recorder.break_before_next(ends)  # Play may go on, as after a lost life.
            if np.count_nonzero(step["truncated"]):  # It is usable only with its last observation.
                recorder.end_episodes(step["truncated"])

    def _record_reset(self, observation: Nest, info: Info, mask: np.ndarray | None) -> None:
        if mask is not None and not self._obeys_mask:  # CartPole's own vector resets all.
            mask = mask | self._recorder.differs(observation)
        rows = True if mask is None else np.asarray(mask, bool)
        self.is_first = self.is_first | rows
        self._ends_in_a_row = self._ends_in_a_row * np.logical_not(rows)
        self._recorder.end_episodes(rows)
        self._recorder.observe(observation, info, rows)
        if self._is_ale:
            self._starts_game(info)
        self._has_ended = self._has_ended & (np.logical_not(rows) | self._resets_again)

    def _starts_game(self, info: Info) -> np.ndarray:
        """Whether each of ale-py's environments has begun a new game since the last call.

        With `life_loss_info`, ale-py sets `terminated` at a lost life and plays on. Its counts of
        frames tell that from a reset.
        """
        starts = _of_each(info, "frame_number") - _of_each(info, "episode_frame_number")
        has_begun = np.asarray(starts != self._game_starts, bool)
        self._game_starts = starts
        return has_begun


def _of_each(info: Info, name: str) -> np.ndarray:
    """Returns an entry of `info` for all environments."""
    if isinstance(info, list):
        return np.fromiter((own.get(name) for own in info), object)
    return info[name]
