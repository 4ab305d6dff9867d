"""Benchmarks deep-learning training, with evidence and uncertainty for every number.

`run` measures, `load` reads a run, and `compare` and `check` judge runs. Each is imported when it is first
used. What a workload file imports is in `trainmark.api`.
"""

# This file is part of every run's copy of the worker, so it must run on Python 3.9 and without the driver.
__version__ = "0.1.0"
__all__ = [
    "CheckResult",
    "CompareResult",
    "RankingResult",
    "RunResult",
    "StoppedError",
    "UserError",
    "check",
    "compare",
    "load",
    "run",
]

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from .library import (
        CheckResult,
        CompareResult,
        RankingResult,
        RunResult,
        StoppedError,
        UserError,
        check,
        compare,
        load,
        run,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'trainmark' has no attribute {name!r}")
        import importlib.util

        if not importlib.util.find_spec("trainmark.library"):
            raise AttributeError(
                f"trainmark.{name} cannot be used inside a trial. In a workload's file, "
                'put the call under `if __name__ == "__main__":`.'
            )
        return getattr(importlib.import_module("trainmark.library"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
