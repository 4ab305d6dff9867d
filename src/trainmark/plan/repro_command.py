"""The command that runs one case of a plan again."""

import shlex

from trainmark.plan.axes import LAYOUT_AXES, starting_with
from trainmark.plan.cases import TWIN, Case
from trainmark.plan.checkpoints import uses_scratch
from trainmark.plan.options.plan import Plan
from trainmark.plan.scripts import repeat_options
from trainmark.worker.params import split_params

# These have no default that holds for every workload, so each is written in a way of its own.
_SPECIAL_AXES = ("batch", "precision", "ranks", "data", "sequence", *LAYOUT_AXES)
_AXES = [
    axis
    for axis in starting_with("strategy", "link_rate", "framework", "cudnn", "stack", "tuning")
    if axis.name not in _SPECIAL_AXES
]
_LOCATION_OPTIONS = ("site", "ranks_per_node", "launcher", "interface", "rendezvous", "start_timeout")


def _flags(options: dict[str, object]) -> list[str]:
    given = {name: value for name, value in options.items() if value not in (None, "") and value is not False}
    return [
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in given.items()
    ]


def _location_options(case: Case, plan: Plan, device: str) -> dict[str, object]:
    listed = [host.name + (f":{host.slots}" if host.slots else "") for host in plan.hosts]
    options = {"device": device, **{name: getattr(plan, name) for name in _LOCATION_OPTIONS}}
    if case.widest > case.processes and len(listed) <= 1 and not plan.ranks_per_node:
        options["ranks_per_node"] = case.share_of_host  # it had the cores of one rank among so many
    return {**options, "hosts": case.axes.host or ",".join(listed) or None}


def _layout_options(case: Case) -> dict[str, object]:
    """Return every value of a case's layout, so that nothing is chosen again."""
    axes, model = case.axes, case.definition.architecture
    options = {name: getattr(axes, name) or None for name in (*LAYOUT_AXES, "sequence", "layers")}
    if model and case.layout:  # without accumulation the micro-batch is the batch
        options.update(micro_batch=axes.micro_batch or axes.batch)
    takes = {"tp": case.definition.has_tensor_parallel_plan, "pp": model, "ep": model and model.experts}
    return {name: value for name, value in options.items() if takes.get(name, True)}


def _work_options(case: Case, plan: Plan, device: str) -> dict[str, object]:
    """Return the options that decide what the case computes and for how long.

    Under a site file even a default is spelled out, since the site may have another.
    """
    axes = case.axes
    options: dict[str, object] = {
        "suite": plan.suite if plan.site or plan.suite != Plan().suite else None,
        "size": axes.size,
        **({"global_batch": axes.global_batch} if axes.global_batch else {"batch": axes.batch or None}),
        "precision": axes.precision,
        "ranks": None if case.definition.is_script and not plan.ranks else axes.ranks,
        "copies": axes.copies if axes.ranks == 1 and (device != "cpu" or axes.copies > 1) else None,
        **{
            axis.name: getattr(axes, axis.name)
            for axis in _AXES
            if plan.site or getattr(axes, axis.name) != axis.default or axis.name in case.modified
        },
        "cold": axes.cold,
        "forward_only": axes.forward_only,
        "scratch": plan.scratch if uses_scratch(case.definition) else None,
        "sweep": axes.sweep,
        "micro_batch": axes.micro_batch,
        **_layout_options(case),
    }
    if case.strategy_digest:
        options["strategy"] = case.strategy.definition + (
            f":{case.strategy.megabytes}" if case.strategy.megabytes else ""
        )
    if axes.ranks == 1:
        options.pop("link_rate", None)
    length = ("epochs", "target_accuracy") if plan.tests_accuracy else ("seconds", "steps", "soak")
    options.update({name: getattr(plan, name) for name in (*length, "rounds", "quick", "timeout")})
    return {**options, "seed": plan.seed if plan.site or plan.seed else None}


def command_for(case: Case, plan: Plan, device: str) -> str:
    """Return the shell command that runs this case again."""
    axes, where = case.axes, _location_options(case, plan, device)
    if plan.synthetic:
        options = {
            **plan.synthetic.model_dump(),
            "ranks": axes.ranks,
            "stack": axes.stack if plan.stack else None,
        }
        return shlex.join(["trainmark", "synthetic", *_flags({**options, **where})])
    path = case.definition.config or case.definition.definition
    workload = path if path in plan.workloads else case.workload.removesuffix(TWIN)
    named = dict.fromkeys([axes.data, case.source])
    data = [
        f"--data={dataset.path or dataset.name}"
        for name in named
        for dataset in plan.data
        if dataset.name == name
    ]
    params = [f"--param={name}={value}" for name, value in split_params(axes.params).items()]
    folder, names = repeat_options(case, plan) or (None, [workload])
    flags = _flags({**_work_options(case, plan, device), **where})
    command = shlex.join(["trainmark", "run", *names, *flags, *data, *params])
    return f"cd {shlex.quote(folder)} && {command}" if folder else command
