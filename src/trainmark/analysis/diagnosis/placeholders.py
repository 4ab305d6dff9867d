"""Points out the names in braces that a failed command received as they were written."""

from collections.abc import Iterator

from trainmark.analysis.results import CaseResult
from trainmark.plan.cases import Case
from trainmark.worker.params import split_params
from trainmark.worker.status import Status


def findings(case: Case, result: CaseResult) -> Iterator[tuple[str, str]]:
    """Yield a hint for each such name. It cannot be refused, since awk's {print} looks the same."""
    if (program := case.definition.program) and result.status in (Status.FAILED, Status.INVALID):
        for name in (name for name in program.param_names if name not in split_params(case.axes.params)):
            yield (
                "placeholder",
                f"The command received {{{name}}} as it is written. If that stands for a value, "
                f"give --param {name}=VALUE.",
            )
