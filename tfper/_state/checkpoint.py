"""Hooks trees and buffers into TensorFlow's checkpoints, as a header and named tensors.

Copies and pickles take the same way. A SavedModel holds the variables as they are.
"""

import abc
import json
import re
import threading
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.trackable import base

from tfper._state.placement import Placement, plain_variable

Tensors = dict[str, tf.Tensor]
Facts = dict[str, Any]

_VERSION = "format version"
_CHECKPOINT = base.SaveType.CHECKPOINT


class Contents(Protocol):
    """What a module saves, and how it reads every format up to its own `version`."""

    version: int
    facts: Facts
    """All that gives the tensors their meaning. A checkpoint must agree with it."""

    def save(self) -> Tensors: ...

    def upgrade_facts(self, facts: Facts, version: int) -> Facts:
        """Returns the facts of a checkpoint of `version`, as this release would state them."""

    def dtypes(self, version: int) -> dict[str, tf.DType]:
        """The tensors that a checkpoint of `version` holds."""

    def restore(self, tensors: Tensors, version: int) -> Any:
        """Returns what a session has to run."""


class Checkpointed(tf.Module):
    """A module whose state lies in a `Placement`, and is saved as its `Contents`."""

    _placement: Placement[Any]
    _BUILT: tuple[str, ...] = ("_placement", "_saver")
    """The attributes that `_allocate` makes, and a pickle leaves out."""

    @abc.abstractmethod
    def _build(self, placement: type[Placement]) -> Contents:
        """Makes `_placement`, from attributes that can be pickled."""

    def _allocate(self, placement: type[Placement]) -> None:
        self._saver = _Saver(self._build(placement))

    def __getstate__(self) -> tuple[Any, ...]:
        placement, contents = self._placement, self._saver.contents
        rest = {n: v for n, v in vars(self).items() if n not in self._BUILT}
        return (
            rest,
            type(placement),
            placement.device,
            self._saver.header.serialize(),
            contents.save(),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        rest, placement, device, header, tensors = state
        self.__dict__.update(rest)
        with tf.device(device):
            self._allocate(placement)
        self._saver.header.deserialize(header)
        self._saver.contents.restore(tensors, self._saver.header.version_read)

    def __copy__(self) -> "Checkpointed":
        """A shallow copy shares the variables."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def _trackable_children(self, save_type: Any = _CHECKPOINT, **kwargs: Any) -> dict[str, Any]:
        if save_type == _CHECKPOINT:  # Every save and every restore asks for these first.
            own = self._saver.begin()
        else:
            parts = {name: self._placement.parts(name) for name in self._placement.variables}
            own = {f"_{n}_{i}": part for n in parts for i, part in enumerate(parts[n])}
        return {**own, **super()._trackable_children(save_type, **kwargs)}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        # A restore asks for each part of the saved object, and silently skips those it lacks.
        if (part := self._saver.find(name)) is not None:
            return part
        part = super()._lookup_dependency(name, *args, **kwargs)
        if part is None and args and not self._saver.has_found_header:
            raise ValueError(self._explain_foreign_part(name))
        return part

    def _explain_foreign_part(self, name: str) -> str:
        return (
            f"The checkpoint holds another kind of object, with a part named {name!r}, where this "
            f"{type(self).__name__} stands. Restore it into the class that saved it."
        )


class _Visit(threading.local):
    """How far this thread's save or restore has come."""

    has_found_header = False
    reading: int | None = None


class _Saver:
    """The two parts of a module that TensorFlow sees.

    It asks for the names of the tensors to read before it reads the header. So the format is also
    told by the name under which the state is saved: `_state` in format 1, then `_state_2` and on.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents, self._visit = contents, _Visit()
        self.header = _Header(contents)
        self._state = _State(contents, self.header, self._visit)

    @property
    def has_found_header(self) -> bool:
        return self._visit.has_found_header

    def begin(self) -> dict[str, Any]:
        self._visit.has_found_header, self._visit.reading = False, None
        suffix = "" if self.contents.version == 1 else f"_{self.contents.version}"
        return {"_header": self.header, f"_state{suffix}": self._state}

    def find(self, name: str) -> Any:
        if name == "_header":
            self._visit.has_found_header = True
            return self.header
        if self._visit.has_found_header and (match := re.fullmatch(r"_state(?:_(\d+))?", name)):
            self._visit.reading = min(int(match[1] or 1), self.contents.version)
            return self._state
        return None


class _Header(tf.train.experimental.PythonState):
    """Refuses a checkpoint that does not fit. TensorFlow restores it before any tensor."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.version_read = contents.version

    def serialize(self) -> str:
        return json.dumps({_VERSION: self._contents.version, **self._contents.facts})

    def deserialize(self, string_value: str) -> None:
        saved = json.loads(string_value)
        version = saved[_VERSION]
        if saved["kind"] == self._contents.facts["kind"]:
            if version > self._contents.version:
                raise ValueError(
                    f"The checkpoint's format version is {version}, but this tfper reads up to "
                    f"{self._contents.version}. Upgrade tfper."
                )
            saved = self._contents.upgrade_facts(saved, version)
        for name, own in json.loads(json.dumps(self._contents.facts)).items():
            if saved.get(name) != own:
                raise ValueError(
                    f"The checkpoint does not fit: its {name} is {saved.get(name)!r}, but here it "
                    f"is {own!r}. Restore it with the arguments that saved it."
                )
        self.version_read = version

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """It never changes, so an asynchronous save needs no copy."""


class _State(base.Trackable):
    """Saves the tensors, and restores them all at once."""

    def __init__(self, contents: Contents, header: _Header, visit: _Visit) -> None:
        self._contents, self._header, self._visit = contents, header, visit

    def _serialize_to_tensors(self) -> Tensors:
        if self._visit.reading is None:
            return self._contents.save()
        # A restore wants only the names and types.
        return {n: tf.constant(0, t) for n, t in self._contents.dtypes(self._visit.reading).items()}

    def _restore_from_tensors(self, restored_tensors: Tensors) -> tf.Operation | None:
        done = self._contents.restore(restored_tensors, self._header.version_read)
        return tf.group([effect for effect in tf.nest.flatten(done) if effect is not None])

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        """Holds the state of this moment for an asynchronous save. The first call is eager."""
        tensors = self._contents.save()
        if self not in object_map:
            object_map[self] = _Held(tensors)
        object_map[self].hold(tensors)


class _Held(base.Trackable):
    """Stands in for a `_State` while another thread writes it to a file."""

    def __init__(self, tensors: Tensors) -> None:
        with tf.device("CPU:0"):
            self._variables = {n: plain_variable(tensor, n) for n, tensor in tensors.items()}

    def hold(self, tensors: Tensors) -> None:
        with tf.device("CPU:0"):
            for name, variable in self._variables.items():
                variable.assign(tensors[name], read_value=False)

    def _serialize_to_tensors(self) -> Tensors:
        return {name: variable.read_value() for name, variable in self._variables.items()}
