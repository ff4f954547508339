"""The Gymnasium wrappers behind `record`. They tell a `Recorder` what each call has done."""

from collections.abc import Callable
from typing import Any

from tfper import _install

_install.require("gymnasium", '"gymnasium>=1.1"')

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from tfper._inputs import Fields
from tfper._sources.recorder import Recorder

_ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_MOST_ENDS_IN_A_ROW = 4
"""Play may go on after a lost life, and the very next step may end it again."""


def refuse_old_gym(space: Any, name: str) -> None:
    """Its classes have the same names as Gymnasium's, so a message must tell them apart."""
    if any(kind.__module__.startswith("gym.") for kind in type(space).__mro__):
        raise TypeError(
            f"{name} is a space of the old Gym, and not of Gymnasium. Build env with "
            "gymnasium.make. An environment of TF-Agents has its own time_step_spec() and "
            "action_spec(), and adds its steps through a driver."
        )


def map_spaces(function: Callable[[Any, str], Any], env: Any, skip_text: bool = False) -> list[Any]:
    """Returns nests of `function(space, its name)` for one environment's observation and action."""

    def nest_of(space: gym.Space, name: str) -> Any:
        if isinstance(space, _ARRAY_SPACES):
            return function(space, name)
        if isinstance(space, spaces.Dict):
            kept = [key for key in space if not (skip_text and isinstance(space[key], spaces.Text))]
            return {key: nest_of(space[key], f"{name}[{key!r}]") for key in kept}
        if isinstance(space, spaces.Tuple):
            return tuple(nest_of(part, f"{name}[{i}]") for i, part in enumerate(space))
        refuse_old_gym(space, name)
        raise TypeError(
            f"{name} is a {type(space).__name__} space, which has no fixed shape of numbers. Wrap "
            "env to have only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple spaces."
        )

    single = "single_" if isinstance(env, VectorEnv) else ""
    names = f"{single}observation_space", f"{single}action_space"
    return [nest_of(getattr(env, name), f"env.{name}") for name in names]


class _Recording:
    """What both wrappers share. A subclass says what a step has done, in `_record_step`."""

    env: Any
    _has_ended: Any
    """Whether the last step of each environment was an end."""
    _record_step: Callable[..., None]
    """Takes all fields of a step's frames but the observations, and then what followed it."""
    _record_reset: Callable[..., None]
    """Takes what a reset gave, and a mask of the environments or None for all."""

    def __init__(self, env: Any, replay: Any, recorder: Recorder, spec: Any, extras: set) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._has_ended = np.zeros(env.num_envs, bool) if isinstance(env, VectorEnv) else False
        self._ends_in_a_row: Any = np.zeros(np.shape(self._has_ended), np.int64)
        self.replay = replay
        """The buffer that takes the steps."""
        self.is_first: Any = np.logical_not(self._has_ended)
        """Whether a reset gave each of the observations that were last returned."""
        self._recorder, self._extras = recorder, extras
        self._action, self._was_reset = Fields(spec["action"], "action"), False
        self._reward_shape = (*np.shape(self._has_ended), *spec["reward"].shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Box2D, MuJoCo and ALE are copied as new environments, which are not in mid-episode."""
        vars(self).update(state)
        envs = getattr(self.env.unwrapped, "envs", [self.env])
        if any(isinstance(env.unwrapped, gym.utils.EzPickle) for env in envs):
            self._recorder.end_all()
            self._lose_track()

    def step(self, action: Any, extras: dict[str, Any] | None = None) -> Any:
        """Steps the environment. `extras` has the values of the fields in `extra_spec`."""
        if not self._was_reset:
            raise gym.error.ResetNeeded("Call reset on the wrapper that record returned first.")
        if (extras or self._extras) and {*(extras or ())} != self._extras:
            raise ValueError(
                f"extras has the fields {sorted(extras or ())}, but extra_spec has "
                f"{sorted(self._extras)}. Pass each of those to every step."
            )
        step = {"action": self._copy(action), **(extras or {})}
        self._recorder.prepare()
        try:
            results = observation, reward, terminated, truncated, info = self.env.step(action)
            step["reward"] = _to_rewards(reward, self._reward_shape)
            step["terminated"] = np.asarray(terminated, bool)
            step["truncated"] = np.asarray(truncated, bool)
            self._recorder.sender.take(self._record_step, step, observation, info)
        except BaseException:
            self._lose_track()
            raise
        self._recorder.flush_if_full()
        return results

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask")  # A vector environment takes it out of `options`.
        self._recorder.prepare()
        try:
            observation, info = self.env.reset(seed=seed, options=options)
            self._recorder.sender.take(self._record_reset, observation, info, mask)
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

    def _count_ends(self, ends: Any) -> None:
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

    def _copy(self, action: Any) -> Any:
        """Returns the action as new arrays, since an environment may change it in place."""
        if (fields := self._action).paths == [()]:
            return _to_array(action, fields.specs[0])
        return fields.unflatten(list(map(_to_array, fields.leaves(action), fields.specs)))


def _to_rewards(rewards: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an array. One small float becomes float32 at once, which spares it a slower check."""
    is_small = isinstance(rewards, float) and abs(rewards) < 1e38
    is_single = is_small or getattr(rewards, "dtype", None) == np.float32
    rewards = np.asarray(rewards, np.float32 if is_single else np.float64)
    if rewards.shape not in (shape, (*shape, 1)) and (*rewards.shape, 1) != shape:
        raise ValueError(f"env's reward has shape {rewards.shape}, not {shape}. Pass reward_spec.")
    return rewards if rewards.shape == shape else rewards.reshape(shape)


def _to_array(action: Any, spec: tf.TensorSpec) -> np.ndarray:
    array = np.array(action)
    return array.astype(spec.dtype.as_numpy_dtype) if array.dtype == bool else array


class RecordEnv(_Recording, gym.Wrapper):
    """Records a single environment."""

    def __init__(self, env: gym.Env, *arguments: Any) -> None:
        super().__init__(env, *arguments)
        while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.Autoreset):
            env = env.env
        self._resets_itself = isinstance(env, gym.wrappers.Autoreset)

    @property
    def spec(self) -> Any:
        """It leaves this wrapper out, so that `gym.make` and Minari can build the environment."""
        return self.env.spec

    def _record_step(self, step: dict[str, Any], observation: Any, info: Any) -> None:
        recorder = self._recorder
        if self._resets_itself and self._has_ended:
            self._record_reset(observation, info, None)
            return
        self._has_ended, self.is_first = bool(step["terminated"] or step["truncated"]), False
        if self._has_ended or self._ends_in_a_row:
            self._count_ends(self._has_ended)
        recorder.add_steps(step)
        recorder.observe(observation, info)
        if self._has_ended:  # Play may go on after a terminal.
            recorder.end_episodes() if step["truncated"] else recorder.break_before_next(True)

    def _record_reset(self, observation: Any, info: Any, mask: np.ndarray | None) -> None:
        self._recorder.end_episodes()
        self._recorder.observe(observation, info)
        self._has_ended, self.is_first = False, True
        self._ends_in_a_row = 0


class RecordVectorEnv(_Recording, VectorWrapper):
    """Records a vector environment."""

    def __init__(self, env: VectorEnv, *arguments: Any) -> None:
        super().__init__(env, *arguments)
        inner = env.unwrapped
        # Environments may share one `metadata`, so an attribute of their own comes first.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise ValueError('env does not say how it resets. Set env.metadata["autoreset_mode"].')
        self._mode, self._is_ale = AutoresetMode(mode), hasattr(inner, "ale")
        if self._is_ale and self._mode is AutoresetMode.SAME_STEP and self._recorder.info:
            raise ValueError(
                "info_spec needs the info of each last observation, which ale-py does not give in "
                'same-step mode. Build env with autoreset_mode="NextStep".'
            )
        # Without shared memory, an AsyncVectorEnv resets after an end even if `reset` came between.
        self._resets_again = getattr(inner, "shared_memory", True) is False
        self._obeys_mask = self._is_ale or isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._game_starts: Any = None

    def _record_step(self, step: dict[str, Any], observation: Any, info: Any) -> None:
        recorder, ends = self._recorder, step["terminated"] | step["truncated"]
        if self._mode is AutoresetMode.DISABLED:
            self._count_ends(ends)
        is_next_step = self._mode is AutoresetMode.NEXT_STEP
        resets = self._has_ended if is_next_step else ends & (self._mode is AutoresetMode.SAME_STEP)
        if self._is_ale:
            resets = resets & self._starts_game(info)
        has_resets, self._has_ended, self.is_first = np.count_nonzero(resets), ends, resets

        if has_resets and is_next_step:
            recorder.end_episodes(resets)
        recorder.add_steps(step, ~resets if has_resets and is_next_step else True)
        if has_resets and not is_next_step:
            recorder.observe_finals(_of_each(info, "final_obs"), info, resets)
            recorder.end_episodes(resets)
        recorder.observe(observation, info)
        if np.count_nonzero(ends):
            recorder.break_before_next(ends)  # Play may go on, as after a lost life.
            if np.count_nonzero(step["truncated"]):  # It is usable only with its last observation.
                recorder.end_episodes(step["truncated"])

    def _record_reset(self, observation: Any, info: Any, mask: np.ndarray | None) -> None:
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

    def _starts_game(self, info: Any) -> np.ndarray:
        """Whether each of ale-py's environments has begun a new game since the last call.

        With `life_loss_info`, ale-py sets `terminated` at a lost life and plays on. Its counts of
        frames tell that from a reset.
        """
        starts = _of_each(info, "frame_number") - _of_each(info, "episode_frame_number")
        before, self._game_starts = self._game_starts, starts
        return np.asarray(starts != before, bool)


def _of_each(info: Any, name: str) -> Any:
    """Returns an entry of `info` for all environments. DictInfoToList makes `info` a list."""
    if isinstance(info, list):
        return np.fromiter((own.get(name) for own in info), object)
    return info[name]
