"""The frames that all sources write, and the buffer that takes them.

Whatever a source is like, it is stored as under `autoreset="next_step"`: an episode's steps, and
then a boundary frame with its last observation. Each episode begins after a break.
"""

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfper._buffer.replay import PrioritizedReplay
from tfper._inputs import Fields
from tfper._inputs.keywords import SourceOptions
from tfper._sending.sender import Sender
from tfper._types import Nest, Shape

STANDARD_FIELDS = "observation", "action", "reward", "terminated", "truncated"


def spec_for(shape: Shape, dtype: npt.DTypeLike) -> tf.TensorSpec:
    """Returns the spec of a field. float64 is stored as float32."""
    return tf.TensorSpec(shape, np.float32 if dtype == np.float64 else dtype)


def frame_spec(observation: Nest, action: Nest, reward: tf.TensorSpec) -> dict[str, Nest]:
    flag = tf.TensorSpec([], tf.bool)
    fields = {"observation": observation, "action": action, "reward": reward}
    return fields | {"terminated": flag, "truncated": flag}


def check_options(options: SourceOptions) -> None:
    """Refuses keywords that are no options of a source's buffer."""
    if fixed := sorted(options.keys() & {"autoreset", "final_observations", "batch_size"}):
        raise ValueError(f"{fixed[0]} follows from the source. Leave it out.")
    if unknown := sorted(options.keys() - SourceOptions.__annotations__):
        raise TypeError(
            f"{unknown[0]} is no option of a buffer. See PrioritizedReplay for those. n_step and "
            "gamma go to sample_transitions, or to the agent."
        )


def check_target(
    replay: object, kinds: tuple[type, ...], max_length: int | None, options: SourceOptions
) -> None:
    """Refuses a `replay` of another kind, and the arguments that only a new buffer can take."""
    if not isinstance(replay, kinds):
        raise TypeError(f"replay must be a PrioritizedReplay, not {type(replay).__name__}.")
    given = list(options) if max_length is None else ["max_length"]
    if given:
        raise ValueError(f"{given[0]} is for a new buffer, but replay was passed. Leave one out.")


def check_buffer(sender: Sender, spec: dict[str, Nest], dtypes: Nest) -> None:
    """Refuses a buffer that cannot take such frames, and tells any other the source's `dtypes`."""
    sink = sender.sink
    if sink.options.stored_autoreset != "next_step":
        raise ValueError('replay must be built with autoreset="next_step", whatever the source.')
    if sink.options.lockstep and len(sender.environments) > 1:
        raise ValueError("replay needs lockstep=False: environments get frames at different times.")
    own = sink.options.fields
    given = Fields(spec)
    if own.paths != given.paths or [s.shape for s in own.specs] != [s.shape for s in given.specs]:
        raise ValueError(
            f"replay has the data_spec {own.describe()}, but the source has {given.describe()}. "
            "Build it with the source's."
        )
    sink.declare(was_float64=[dtype == np.float64 for dtype in tf.nest.flatten(dtypes)])


def new_buffer(
    spec: Nest, count: int, max_length: int, options: SourceOptions
) -> PrioritizedReplay:
    filled_in: SourceOptions = {"windows": "transitions", "lockstep": False}
    filled_in.update(options)
    return PrioritizedReplay(spec, count, max_length, autoreset="next_step", **filled_in)
