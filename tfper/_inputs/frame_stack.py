"""`FrameStack`: which field stacks the latest images, and how."""

import dataclasses

import numpy as np

from tfper._inputs import checks
from tfper._inputs.fields import Fields, as_path
from tfper._types import FieldName


@dataclasses.dataclass(frozen=True)
class FrameStack:
    """Says that a field holds the latest `size` images, so that each is stored only once.

    Attributes:
      size: The number of images in a stack.
      field: The name of a top-level field, or a tuple that is a path into the nest.
      axis: The field's axis that holds the images as `size` equal blocks, oldest first.
      padding: What stands before an episode's first image: that image ("repeat"), or "zero".
    """

    size: int
    field: FieldName = "observation"
    axis: int = -1
    padding: str = "repeat"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", checks.positive_int("frame_stack", self.size))
        checks.choice("frame_stack's padding", self.padding, ("repeat", "zero"))
        if isinstance(self.axis, bool) or not isinstance(checks.static(self.axis), int):
            raise TypeError(f"frame_stack's axis must be an integer, not {self.axis!r}.")


def as_stack(stack: FrameStack | int) -> FrameStack:
    return stack if isinstance(stack, FrameStack) else FrameStack(stack)


def resolve(stack: FrameStack, fields: Fields) -> FrameStack:
    """Checks it against the spec. In the result, `field` is a path and `axis` is not negative."""
    path = as_path(stack.field)
    if path not in fields.paths:
        raise ValueError(
            f"frame_stack's field {stack.field!r} is not one tensor of data_spec. Give "
            f"tfper.FrameStack({stack.size}, field=...) one of the paths {fields.paths}."
        )
    shape = fields.specs[fields.paths.index(path)].shape.as_list()
    likely = shape.index(stack.size) if stack.size in shape else "..."
    if not -len(shape) <= stack.axis < len(shape) or shape[stack.axis] % stack.size:
        axis = "a last axis" if stack.axis == -1 else f"an axis {stack.axis}"
        raise ValueError(
            f"frame_stack needs the field {stack.field!r} to have {axis} of {stack.size} equal "
            f"blocks, but its shape is {shape}. Name the axis of the images with "
            f"tfper.FrameStack({stack.size}, axis={likely})."
        )
    if stack.axis == -1 and shape[-1] > stack.size > 1 and stack.size in shape:
        raise ValueError(
            f"frame_stack would take the last axis of the shape {shape} for {stack.size} images "
            f"side by side. You likely mean tfper.FrameStack({stack.size}, axis={likely}). If not, "
            f"pass axis={len(shape) - 1}."
        )
    return dataclasses.replace(stack, field=path, axis=int(stack.axis) % len(shape))


def lead_in(stack: FrameStack, stacks: np.ndarray) -> np.ndarray:
    """Returns the stacks that lead from an episode's start to each of `stacks`, as `[n, size - 1]`.

    For the images abc, those stacks are aaa and aab.
    """
    axis = stack.axis + 1
    images = np.split(stacks, stack.size, axis)
    padded = _padding(stack, images[0]) + images
    steps = [np.concatenate(padded[i : i + stack.size], axis) for i in range(stack.size)]
    return np.stack(steps, 1)[:, :-1]


def is_first(stack: FrameStack, stacks: np.ndarray) -> np.ndarray:
    """Whether each of `stacks` could be an episode's first: one image, and otherwise padding."""
    axis = stack.axis + 1
    newest = np.split(stacks, stack.size, axis)[-1]
    firsts = np.concatenate([*_padding(stack, newest), newest], axis)
    return (firsts == stacks).reshape(len(stacks), -1).all(1)


def _padding(stack: FrameStack, first_images: np.ndarray) -> list[np.ndarray]:
    """Returns the images that stand before an episode's first."""
    images = first_images if stack.padding == "repeat" else np.zeros_like(first_images)
    return [images] * (stack.size - 1)
