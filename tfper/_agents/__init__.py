"""The TF-Agents adapter. Importing it imports `tf_agents`."""

import importlib
import os

from tfper import _install
from tfper._xla import internals

# Their own requirements would replace the user's TensorFlow, or fail to install.
_PACKAGES = f'--no-deps tf-agents==0.19.0 "tf-keras=={internals.RELEASE}.*"'
_CURE = f"{_PACKAGES}, and install tfper with its extra `agents`."
_install.require("tf_agents", _CURE)
if not internals.COMES_WITH_KERAS_2:
    _install.require("tf_keras", _CURE)
_install.require("tensorflow_probability", '".[agents]", in a clone of tfper.')
# Left alone, this case fails deep inside TensorFlow Probability. Setting the variable here would
# change the user's Keras.
_HAS_LEGACY_KERAS = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
if not (internals.COMES_WITH_KERAS_2 or _HAS_LEGACY_KERAS):
    raise ImportError("TF-Agents needs Keras 2: set TF_USE_LEGACY_KERAS=1 before TensorFlow loads.")

_VERSION = importlib.import_module("tf_agents").__version__
if not _VERSION.startswith("0.19."):  # `private.py` has the private names that may differ.
    raise ImportError(f"tfper needs TF-Agents 0.19, not {_VERSION}. Run: pip install {_PACKAGES}")
