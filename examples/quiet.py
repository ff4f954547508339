"""Imported first, it keeps other libraries' notices off the screen. Errors still show."""

import logging
import os
import sys
import warnings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.modules["gym_notices"] = None  # type: ignore[assignment]  # The old Gym prints it, if found.
warnings.filterwarnings("ignore", module="gym|keras|pygame|tensorflow|tf_agents|tf_keras")
warnings.filterwarnings("ignore", category=SyntaxWarning)  # From TF-Agents, through AutoGraph.
for name in "absl", "tensorflow":
    logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
