"""`trainmark.run`."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from trainmark.cli.options import check_resume
from trainmark.errors import UserError
from trainmark.launch.signals import StoppedError, deferred_signals
from trainmark.library.arguments import (
    PathLike,
    Values,
    as_options,
    naming_keywords,
    optional_path,
    require_switches,
    with_keywords,
)
from trainmark.library.results import RunResult
from trainmark.plan.files.validation import as_list
from trainmark.plan.options.layering import planned

# Every other keyword of `run` is passed on as the plan's field of that name.
_OWN_KEYWORDS = ("plan", "out", "resume", "retry_failed", "trust", "progress")


def run(
    workloads: Values[PathLike] | None = None,
    *,
    # The axes.
    batch: Values[int | str] | None = None,
    precision: Values[str] | None = None,
    ranks: Values[int] | None = None,
    strategy: Values[PathLike] | None = None,
    link_rate: Values[str] | None = None,
    data: Values[PathLike] | None = None,
    loader: Values[str] | None = None,
    stack: Values[str] | None = None,
    framework: Values[str] | None = None,
    cudnn: Values[bool | str] | None = None,
    tuning: Values[str] | None = None,
    tp: Values[int] | None = None,
    pp: Values[int] | None = None,
    ep: Values[int] | None = None,
    shard: Values[int] | None = None,
    sequence: Values[int] | None = None,
    recompute: Values[str] | None = None,
    param: Mapping[str, Values[str | float]] | None = None,
    # What runs.
    script: Values[str] | None = None,
    items_per_step: Values[int | str] | None = None,
    forward_only: bool | None = None,
    suite: PathLike | None = None,
    skip: Values[str] | None = None,
    size: str | None = None,
    device: str | None = None,
    layers: int | None = None,
    global_batch: int | None = None,
    micro_batch: int | None = None,
    ranks_per_node: int | None = None,
    copies: int | None = None,
    each_host: bool | None = None,
    cold: bool | None = None,
    sweep: bool | None = None,
    profile: bool | None = None,
    scratch: PathLike | None = None,
    epochs: float | None = None,
    target_accuracy: float | None = None,
    keep_weights: bool | None = None,
    # How it is timed.
    rounds: int | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    soak: str | None = None,
    timeout: float | None = None,
    quick: bool | None = None,
    no_interleave: bool | None = None,
    seed: int | None = None,
    # Where it runs.
    site: PathLike | None = None,
    hosts: Values[PathLike] | None = None,
    launcher: str | None = None,
    interface: str | None = None,
    rendezvous: str | None = None,
    start_timeout: float | None = None,
    # The plan file, and the run folder.
    plan: PathLike | None = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    retry_failed: bool = False,
    trust: bool = False,
    progress: bool = True,
) -> RunResult:
    """Train workloads in shuffled rounds, verify each trial, and return the results.

        result = trainmark.run("resnet18", precision=["fp32", "bf16"], rounds=6)
        result.comparisons[0].verdict

    `workloads` are names, .py files or Hugging Face configs. With none, the whole suite runs. Each keyword
    is the option of `trainmark run` with that name, and None leaves it at its default. An axis takes one
    value or a list, whose first value is the baseline. `progress=False` prints nothing.

    Bad input raises UserError. A case that fails does not raise: see its `status`, or the result's `passed`.
    Ctrl-C raises KeyboardInterrupt, and any other early end raises StoppedError. `resume=` continues both.
    """
    arguments = dict(locals())  # first, while there are no other variables

    from trainmark.cli.measuring import execution  # slow to import, and not needed to read a run
    from trainmark.present.progress import QuietProgress, make_progress

    with naming_keywords(RUN_KEYWORDS):
        options = as_options({name: value for name, value in arguments.items() if name not in _OWN_KEYWORDS})
        _require_names(options.get("workloads", []))
        require_switches(retry_failed=retry_failed, trust=trust, progress=progress)
        plan_file, new_folder = optional_path("plan", plan), optional_path("out", out)
        old_folder = optional_path("resume", resume)
        check_resume(
            old_folder, retry_failed, trust, {**dict.fromkeys(options, True), "plan": plan, "out": out}
        )
        with contextlib.ExitStack() as scope:
            if old_folder:
                folder, cluster = execution.reopen(old_folder, options, trust)
            else:
                folder, cluster = execution.begin(
                    scope.enter_context(planned(options, plan_file)), new_folder
                )
            advice = f"Continue with: trainmark.run(resume={str(folder.path)!r})"
            shown = make_progress() if progress else QuietProgress()
            with _advising_after_ctrl_c(advice), deferred_signals() as stop:
                report, stopped = execution.finish_run(
                    folder, cluster, stop, shown, is_new=not old_folder, retry=retry_failed
                )
    if not report.complete:
        cause = with_keywords(execution.why_unfinished(stopped), RUN_KEYWORDS)
        raise StoppedError(f"{cause}. {advice}")
    return RunResult(**vars(report))


RUN_KEYWORDS = frozenset(inspect.signature(run).parameters)


def _require_names(workloads: Any) -> None:
    if any(map(callable, as_list(workloads))):
        raise UserError(
            "`workloads`: each trial starts in a fresh process, so it cannot take a class, a model or a "
            "function. Write the workload to a .py file, and give its path."
        )


@contextlib.contextmanager
def _advising_after_ctrl_c(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The trials that finished are saved. {advice}") from None
