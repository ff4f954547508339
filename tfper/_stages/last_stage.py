"""A stage that takes its inputs from the caller. It runs alone, or after a `Runner`'s step."""

from tfper._python.values import PythonValues
from tfper._stages import graphs, status, tracing
from tfper._stages.joining import Leaves, Programs
from tfper._stages.stage import JitCompile, UserStage, Values


class LastStage:
    def __init__(
        self, declared: UserStage, inputs: Values, jit_compile: JitCompile, python: PythonValues
    ) -> None:
        """`inputs` has the specs of what the stage takes. Its values must be flat lists."""
        self.inputs = inputs
        self.python = python
        self._declared = declared
        self._failures = status.Failures()
        with graphs.LOCK:
            with python.tracing():
                self.traced = tracing.trace(declared, inputs, jit_compile, self._failures)
            self._reason_to_stay_python = python.reason_to_stay_python()
        statuses = [declared.status] if self.traced.has_checks else []
        self.outputs = [*declared.gives, *statuses]
        self._programs: Programs | None = None

    @property
    def can_join(self) -> bool:
        """Whether it can become a part of a step's program, and needs no Python after the step."""
        return not (self._reason_to_stay_python or self.python.feeder.feeds_each_step)

    def __str__(self) -> str:
        if self._reason_to_stay_python is None:
            return str(self.traced)
        return f"{self.traced.name}: plain Python ({self._reason_to_stay_python})"

    def run_alone(self, values: Leaves) -> Leaves:
        if self._reason_to_stay_python:
            values.update(self._declared.run(values))
            return values
        if self._programs is None:
            with graphs.LOCK:
                self._programs = self._programs or Programs(
                    [self.traced], self.inputs, self.outputs
                )
        self.python.refresh()
        return self.checked(self._programs(values))

    def checked(self, values: Leaves) -> Leaves:
        """Raises at once on any device, since the caller is about to wait for the results."""
        if self.traced.has_checks:
            self._failures.raise_for(values[self._declared.status][0])
        return values
