"""Hooks trees and buffers into TensorFlow's checkpoints, as a header and named tensors.

Copies and pickles take the same way. A SavedModel holds the variables as they are.
"""

import abc
import json
import re
import threading
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfper._state.placement import Placement
from tfper._types import Nest
from tfper._xla import internals

Tensors = dict[str, tf.Tensor]
Metadata = dict[str, Any]

_VERSION = "format version"


class Contents(Protocol):
    """What a module saves, and how it reads every format up to its own `version`."""

    version: int
    metadata: Metadata
    """All that gives the tensors their meaning. A checkpoint must agree with it."""

    def save(self) -> Tensors: ...

    def notes(self) -> Metadata:
        """Returns more entries for the header, which a restore does not compare."""
        return {}

    def take_notes(self, saved: Metadata) -> None:
        """Reads those entries from the header of a checkpoint that fits."""
        return None

    def upgrade_metadata(self, metadata: Metadata, version: int) -> Metadata:
        """Returns the metadata of a checkpoint of `version`, as this release would write it."""
        return metadata

    def dtypes(self, version: int) -> dict[str, tf.DType]:
        """Returns the names and types of the tensors in a checkpoint of `version`."""

    def restore(self, tensors: Tensors, version: int) -> Nest:
        """Assigns the tensors of a checkpoint. Returns what a session has to run for that."""


class _Pickled(NamedTuple):
    """What a pickle or a deep copy holds of a module."""

    attributes: dict[str, Any]
    placement_class: type[Placement]
    device: str
    header: str
    tensors: Tensors


class Checkpointed(internals.SavedModule):
    """A module whose state lies in a `Placement`, and is saved as its `Contents`."""

    _placement: Placement[Any]
    _BUILT: tuple[str, ...] = ("_placement", "_saver")
    """The attributes that `_allocate` makes, and a pickle leaves out."""

    @abc.abstractmethod
    def _build(self, placement: type[Placement]) -> Contents:
        """Makes `_placement`, from attributes that can be pickled."""

    def _allocate(self, placement: type[Placement]) -> None:
        self._saver = _Saver(self._build(placement))

    def __getstate__(self) -> _Pickled:
        return _Pickled(
            attributes={name: x for name, x in vars(self).items() if name not in self._BUILT},
            placement_class=type(self._placement),
            device=self._placement.device,
            header=self._saver.header.serialize(),
            tensors=self._saver.contents.save(),
        )

    def __setstate__(self, state: _Pickled) -> None:
        self.__dict__.update(state.attributes)
        with tf.device(state.device):
            self._allocate(state.placement_class)
        self._saver.header.deserialize(state.header)
        self._saver.header.restore(state.tensors)

    def __copy__(self) -> "Checkpointed":
        """A shallow copy shares the variables."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def _parts_to_save(self, for_checkpoint: bool) -> dict[str, Any]:
        if for_checkpoint:
            return self._saver.begin()
        parts = {name: self._placement.parts(name) for name in self._placement.variables}
        return {f"_{name}_{i}": part for name in parts for i, part in enumerate(parts[name])}

    def _part_to_restore(self, name: str, is_unknown: bool) -> internals.Trackable | None:
        part = self._saver.find(name)
        if is_unknown and not self._saver.progress.has_found_header:
            raise ValueError(self._explain_foreign_part(name))
        return part

    def _explain_foreign_part(self, name: str) -> str:
        return (
            f"The checkpoint holds another kind of object, with a part named {name!r}, where this "
            f"{type(self).__name__} stands. Restore it into the class that saved it."
        )


class _Progress(threading.local):
    """How far this thread's save or restore has come."""

    has_found_header = False
    version_to_read: int | None = None
    """It is None unless a restore has found the saved tensors."""


class _Saver:
    """The two parts of a module that TensorFlow sees: the header and the tensors.

    A restore asks for the names of the tensors before it reads the header. So the format is also
    told by the name under which they are saved: `_state` in format 1, then `_state_2` and on.
    """

    def __init__(self, contents: Contents) -> None:
        progress = _Progress()
        header = _Header(contents)
        self.contents = contents
        self.progress = progress
        self.header = header

        # Methods would make a cycle of references, which would keep the frames alive.
        def serialize() -> Tensors:
            if progress.version_to_read is None:
                return contents.save()
            dtypes = contents.dtypes(progress.version_to_read)  # All that a restore asks for.
            return {name: tf.constant(0, dtype) for name, dtype in dtypes.items()}

        self._tensors = internals.SavedTensors(contents.save, header.restore, serialize)

    def begin(self) -> dict[str, Any]:
        """Starts a save or a restore. Returns the two parts, by the names to save them under."""
        self.progress.has_found_header = False
        self.progress.version_to_read = None
        suffix = "" if self.contents.version == 1 else f"_{self.contents.version}"
        return {"_header": self.header, f"_state{suffix}": self._tensors}

    def find(self, name: str) -> internals.Trackable | None:
        """Returns the part that restores what a checkpoint holds under `name`, or None."""
        if name == "_header":
            self.progress.has_found_header = True
            return self.header
        match = re.fullmatch(r"_state(?:_(\d+))?", name)
        if not (match and self.progress.has_found_header):
            return None
        self.progress.version_to_read = min(int(match[1] or 1), self.contents.version)
        return self._tensors


class _Header(internals.SavedString):
    """The format version and the metadata, as JSON. It refuses a checkpoint that does not fit."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._version_read = contents.version

    def restore(self, tensors: Tensors) -> Nest:
        return self._contents.restore(tensors, self._version_read)

    def serialize(self) -> str:
        contents = self._contents
        return json.dumps({_VERSION: contents.version, **contents.metadata, **contents.notes()})

    def deserialize(self, string_value: str) -> None:
        saved = json.loads(string_value)
        version = saved[_VERSION]
        if saved["kind"] == self._contents.metadata["kind"]:
            if version > self._contents.version:
                raise ValueError(
                    f"The checkpoint's format version is {version}, but this tfper reads up to "
                    f"{self._contents.version}. Upgrade tfper."
                )
            saved = self._contents.upgrade_metadata(saved, version)
        then = " Then pass that buffer to copy_from." if saved["kind"] == "buffer" else ""
        for name, own in json.loads(json.dumps(self._contents.metadata)).items():
            if saved.get(name) != own:
                raise ValueError(
                    f"The checkpoint does not fit: its {name} is {saved.get(name)!r}, but here it "
                    f"is {own!r}. Restore it with the arguments that saved it.{then}"
                )
        self._contents.take_notes(saved)
        self._version_read = version
