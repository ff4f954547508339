"""Where frames go: the slots, keys and ids of a ring, and the plan of each add."""

from tfper._writing.plans import Plan
from tfper._writing.ring import NO_KEY, KeysAndIds, Ring
