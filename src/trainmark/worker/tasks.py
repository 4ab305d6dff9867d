"""The tasks that the driver can ask a new process to run. Each task imports only what it needs."""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from . import failures
from .host.temporary import shorten_temporary_path
from .protocol import BadInputError, Nothing, RankPlacement, Rendezvous, Source, Spec
from .status import Phase
from .trial.tuning import tune_process

if TYPE_CHECKING:
    from .trial.run import Adapter

Emit = Callable[..., None]


def _probe(emit: Emit) -> Any:
    from .host.probe import probe

    return probe()


def _probe_framework(emit: Emit, name: str) -> Any:
    from .host.probe import probe_framework

    return probe_framework(name)


def _describe(emit: Emit, definition: str) -> Any:
    from .plugins import describe

    return describe(definition)


def _try_strategy(emit: Emit, definition: str) -> Any:
    from .plugins import try_class
    from .strategies.base import Strategy

    try_class(Path(definition), Strategy)
    return Nothing()


def _try_shaping(emit: Emit) -> Any:
    from .host.link_shaping import make_network

    make_network(2, 1e9)
    return Nothing()


def _prepare(emit: Emit, path: str, cache: str) -> Any:
    from .data.registry import prepare

    return prepare(path, cache)


def _generate(emit: Emit, size: str, cache: str, threads: int) -> Any:
    from .data.generated import generate

    return generate(size, cache, threads)


def _progress(emit: Emit) -> Callable[[int, int], None]:
    return lambda done, total: emit("progress", done=done, total=total)


def _make_data(emit: Emit, target: str, form: str, **options: Any) -> Any:
    from .data.tools import make

    return make(Path(target), form, _progress(emit), **options)


def _convert_data(emit: Emit, path: str, cache: str, target: str, form: str) -> Any:
    from .data.tools import convert

    return convert(_prepare(emit, path, cache), Path(target), form, _progress(emit))


def _survey_data(emit: Emit, path: str, cache: str) -> Any:
    from .data.tools import survey

    return survey(_prepare(emit, path, cache), _progress(emit))


def _adopt(emit: Emit, source: dict[str, Any], cache: str) -> Any:
    """Return data that another host prepared. Prepare it again only if the hosts do not share its cache."""
    remote = Source(**source)
    if not os.path.exists(remote.path):
        raise BadInputError(
            f"{remote.path} is not visible here; it must be on a file system that the hosts share"
        )
    return remote if os.path.exists(remote.prepared) else _prepare(emit, remote.path, cache)


def _fingerprint(emit: Emit, device: str) -> Any:
    from .frameworks.pytorch.measure.host_checks import fingerprints

    return fingerprints(device)


def _allreduce(emit: Emit, spec: dict[str, Any], seat: dict[str, Any], rendezvous: Any, listener: Any) -> Any:
    from .frameworks.pytorch.measure.host_checks import allreduce

    emit("phase", phase=Phase.RENDEZVOUS)
    return allreduce(Spec.from_json(spec), RankPlacement(**seat), Rendezvous(**rendezvous), listener)


def _fabric(emit: Emit, **arguments: Any) -> Any:
    from .frameworks.pytorch.measure.fabric import measure_fabric

    return measure_fabric(emit, **arguments)


def _health(emit: Emit, **arguments: Any) -> Any:
    from .health.reading import read_health

    return read_health(**arguments)


def _clear_scratch(emit: Emit, **arguments: Any) -> Any:
    from .host.scratch import clear_scratch

    return clear_scratch(**arguments)


def _mark_scratch(emit: Emit, **arguments: Any) -> Any:
    from .host.scratch import mark_scratch

    return mark_scratch(**arguments)


def _survey_scratch(emit: Emit, **arguments: Any) -> Any:
    from .host.scratch import survey_scratch

    return survey_scratch(**arguments)


def _make_adapter(spec: Spec, placement: RankPlacement) -> Adapter:
    if spec.framework == "torch":
        from .frameworks.pytorch.adapter import TorchAdapter

        return TorchAdapter(spec, placement)
    from .graphs.adapter import GraphAdapter

    return GraphAdapter(spec, placement)


def _trial(
    emit: Emit,
    spec: dict[str, Any],
    seat: dict[str, Any],
    rendezvous: Any = None,
    listener: Any = None,
    turns_fd: int | None = None,
) -> Any:
    trial_spec, placement = Spec.from_json(spec), RankPlacement(**seat)
    if trial_spec.command and trial_spec.command.is_script:
        from .script.run import run_script

        conclude = functools.partial(_conclude, "trial", emit)
        run_script(trial_spec, placement, rendezvous and Rendezvous(**rendezvous), listener, emit, conclude)
    if trial_spec.command:
        from .trial.external_command import run_command

        return run_command(trial_spec, placement, rendezvous and Rendezvous(**rendezvous), listener, emit)
    shorten_temporary_path()
    applied = tune_process(
        trial_spec, placement
    )  # before any thread pool exists, so that its threads inherit it
    from .trial.run import run_trial

    result = run_trial(
        _make_adapter(trial_spec, placement),
        trial_spec,
        placement,
        rendezvous and Rendezvous(**rendezvous),
        listener,
        emit,
        turns_fd,
    )
    if trial_spec.shares_evidence:
        return result
    # Only the first process's curves are plotted. Those of thousands of ranks would use too much memory.
    if placement.process and (step_times := result.window.step_times):
        window = dataclasses.replace(result.window, step_times=dataclasses.replace(step_times, timeline=[]))
        result = dataclasses.replace(result, window=window)
    parts = [dataclasses.replace(part, curve=[]) if placement.process else part for part in result.parts]
    return dataclasses.replace(result, parts=parts, applied={**applied, **result.applied})


def _trace(emit: Emit, spec: dict[str, Any], processes: int) -> Any:
    from .frameworks.pytorch.export.translation import trace

    shorten_temporary_path()
    return trace(Spec.from_json(spec), Path(spec["network"]), processes)


def _write_reference(emit: Emit, spec: dict[str, Any]) -> Any:
    from .frameworks.pytorch.export.parity_reference import write_reference

    shorten_temporary_path()
    return write_reference(Spec.from_json(spec), Path(spec["network"]))


def _parity(emit: Emit, spec: dict[str, Any], seat: dict[str, Any]) -> Any:
    from .graphs.analysis.parity import measure

    return measure(Spec.from_json(spec), RankPlacement(**seat))


def _inspect(emit: Emit, **arguments: Any) -> Any:
    from .graphs.analysis.inspection import inspect

    return inspect(**arguments)


TASKS: dict[str, Callable[..., Any]] = {
    "probe": _probe,
    "describe": _describe,
    "try_strategy": _try_strategy,
    "try_shaping": _try_shaping,
    "prepare": _prepare,
    "generate": _generate,
    "make_data": _make_data,
    "convert_data": _convert_data,
    "survey_data": _survey_data,
    "adopt": _adopt,
    "fingerprint": _fingerprint,
    "allreduce": _allreduce,
    "fabric": _fabric,
    "health": _health,
    "clear_scratch": _clear_scratch,
    "mark_scratch": _mark_scratch,
    "survey_scratch": _survey_scratch,
    "trial": _trial,
    "probe_framework": _probe_framework,
    "trace": _trace,
    "write_reference": _write_reference,
    "parity": _parity,
    "inspect": _inspect,
}
# These run no code of the user's and no framework, so an unexpected exception in them is trainmark's bug.
_OWN_CODE_ONLY = {"prepare", "generate", "adopt", "make_data", "convert_data", "survey_data", "inspect"}


def perform(task: str, arguments: dict[str, Any], events_fd: int) -> NoReturn:
    """Run one task, write its events to `events_fd`, and exit. The last event is `result` or `error`."""
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT)  # at a time-out, the log shows where it hung
    events = os.fdopen(events_fd, "w", encoding="utf-8")

    def emit(event: str, **fields: Any) -> None:
        events.write(json.dumps({"event": event, "time": time.time(), **fields}, default=str) + "\n")
        events.flush()

    _conclude(task, emit, lambda: TASKS[task](emit, **arguments))


def _conclude(task: str, emit: Emit, work: Callable[[], Any]) -> NoReturn:
    """Call `work`, report its result or its error, and exit."""
    code = 1
    try:
        value = work()
        emit("result", value=value if isinstance(value, list) else dataclasses.asdict(value))
        code = 0
    except BaseException as error:
        traceback.print_exc()
        sys.stdout.flush()
        status, reason = failures.classify(error)
        is_bug = task in _OWN_CODE_ONLY and isinstance(error, Exception) and not failures.is_expected(error)
        emit("error", status=status, reason=reason, **({"bug": traceback.format_exc()} if is_bug else {}))
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)  # a framework's own shutdown can hang on a dead peer
