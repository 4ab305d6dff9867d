"""The functions that `import trainmark` offers. They take the same steps as the commands of their names."""

from trainmark.errors import UserError
from trainmark.launch.signals import StoppedError
from trainmark.library.reading import check, compare, load
from trainmark.library.results import CheckResult, CompareResult, RankingResult, RunResult
from trainmark.library.running import run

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
