"""Runs a user's script as `__main__` in this process, and attaches to PyTorch when the script imports it.

PyTorch is not imported before that, since a script may first set variables that its import reads.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from .. import imports
from ..host.temporary import shorten_temporary_path
from ..protocol import BadInputError, RankPlacement, Rendezvous, Spec
from ..status import Phase
from ..trial.control_plane import SingleProcess, TcpControlPlane
from ..trial.external_command import command_environment, torchrun_variables
from .records import NEVER_STEPPED

if TYPE_CHECKING:
    from .session import Session

# Calls a function, reports its result or its error, and ends the process.
Conclude = Callable[[Callable[[], Any]], NoReturn]


class _TorchFinder:
    """An entry of `sys.meta_path` that calls a function as soon as PyTorch has been imported."""

    def __init__(self, on_import: Callable[[], None]) -> None:
        self._on_import, self._is_searching = on_import, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:  # a library may only be asking whether PyTorch is installed
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_tell(module: Any) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self._on_import()

            loader.exec_module = execute_and_tell
        return spec


def _elastic_variables(variables: dict[str, str]) -> dict[str, str]:
    """Return the rest of torchrun's variables. Without its run id, Lightning would start ranks of its own."""
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": variables["RANK"],
        "ROLE_WORLD_SIZE": variables["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _execute(words: list[str]) -> None:
    """Run the script as Python would. Return if it ends with the exit code 0."""
    sys.argv = words
    sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int) and ending.code & 0xFF:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ending.code & 0xFF)  # the driver then quotes the last line that it printed
        if not (ending.code is None or isinstance(ending.code, int)):
            raise BadInputError(f"the script exited: {ending.code}") from ending


def run_script(
    spec: Spec,
    placement: RankPlacement,
    rendezvous: Rendezvous | None,
    listener: int | None,
    emit: Callable[..., None],
    conclude: Conclude,
) -> NoReturn:
    """Run the spec's script for one process.

    A script that trains for long enough never returns: `conclude` ends the process inside one of its steps.
    """
    command, sessions = spec.command, list["Session"]()
    assert command
    words = [os.path.expanduser(word.replace("{python}", sys.executable)) for word in command.words]
    words[0] = os.path.normpath(os.path.join(command.folder, words[0]))
    for path in (command.folder, words[0]):
        if not os.path.exists(path):
            raise BadInputError(f"{path} is not visible here")
    environment = command_environment(spec, placement)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(command.folder)
    os.environ["PWD"] = command.folder
    shorten_temporary_path()
    if placement.cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, placement.cpus)

    emit("phase", phase=Phase.RENDEZVOUS)
    control_plane = (
        TcpControlPlane(placement.process, spec.processes, rendezvous, listener) if rendezvous else None
    )

    def attach() -> None:
        from .session import Session

        sessions.append(Session(spec, placement, words, control_plane or SingleProcess(), emit, conclude))

    with contextlib.ExitStack() as held:
        if command.as_torchrun:
            variables = torchrun_variables(spec, placement, control_plane, held)
            os.environ.update(variables, **_elastic_variables(variables))
        emit("phase", phase=Phase.BUILDING)
        imports.follow("workload", Path(words[0]))
        if "torch" in sys.modules:
            attach()
        else:
            sys.meta_path.insert(0, _TorchFinder(attach))
        _execute(list(words))
    if sessions and (reason := sessions[0].why_unfinished()):
        raise BadInputError(reason)
    what = "taking an optimizer step" if sessions else "importing PyTorch"
    raise BadInputError(f"the script ended without {what}. {NEVER_STEPPED}")
