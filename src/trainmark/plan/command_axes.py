"""Refuses a comparison that external commands would leave out, because they cannot receive its values."""

from collections.abc import Sequence

from trainmark.errors import OptionError
from trainmark.plan import params
from trainmark.plan.axes import AXES
from trainmark.plan.files.external_command import ExternalCommand
from trainmark.plan.llm.checks import require_options_used
from trainmark.plan.options.plan import Plan
from trainmark.plan.options.types import LARGEST
from trainmark.plan.selection import Selected


def _obstacle(program: ExternalCommand, axis: str, values: Sequence[int | str]) -> str | None:
    """Return why a command cannot run at several of these values and the fix, or None if it can."""
    if axis == "stack" or (axis == "ranks" and (not program.starts_ranks or program.takes("hosts"))):
        return None
    if AXES[axis].of_our_loop and program.script:
        return "is a script, which has its own loop. Leave it out, and vary its arguments with --param."
    if AXES[axis].of_our_loop:
        return (
            "is an external command, and this option controls only trainmark's own training loop. "
            "Leave it out, and give the suite one command for each variant."
        )
    if not program.takes(axis):
        return (
            f"has no {{{axis}}} in its command. Put {{{axis}}} where the command takes it, or give one value."
        )
    if sum(value != LARGEST for value in values) < 2:
        return "is an external command, whose largest batch cannot be searched for. Give numbers."
    return None


def require_comparable(selected: Sequence[Selected], plan: Plan) -> None:
    """Raise OptionError if an axis has several values, and no command or other workload receives them.

    If any workload does, the commands that cannot run once, and the report says so. The options of layouts
    and each param must reach some workload even with one value.
    """
    require_options_used(selected, plan, has_loaded_files=False)
    params.require_read(selected, plan)
    programs = {workload.name: workload.definition.program for workload in selected}
    others = [workload.definition for workload in selected if not workload.definition.program]
    for axis, values in plan.varied_axes().items():
        if axis not in AXES:  # a param
            continue
        obstacles = {name: _obstacle(program, axis, values) for name, program in programs.items() if program}
        if obstacles and all(obstacles.values()) and not any(map(AXES[axis].applies, others)):
            name, obstacle = next(iter(obstacles.items()))
            given = f"--{axis.replace('_', '-')} {','.join(map(str, values))}"
            raise OptionError(axis, f"{given} would compare nothing: {name} {obstacle}")
