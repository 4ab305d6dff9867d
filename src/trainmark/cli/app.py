"""The command line's entry point."""

import sys
from typing import Annotated, NoReturn

import typer

from trainmark import __version__
from trainmark.cli import data, doctor, listing, serve, streams
from trainmark.cli.help import GroupedCommands
from trainmark.cli.hints import HintingCommand
from trainmark.cli.jobs import cancel, status, submit
from trainmark.cli.measuring import parity, run, selftest, synthetic
from trainmark.cli.options import expands_paths
from trainmark.cli.output import BAD_INPUT, STOPPED, deliver
from trainmark.cli.results import check, compare, history, importing, inspection, pack, reference, report
from trainmark.errors import UserError
from trainmark.launch.signals import StoppedError
from trainmark.store import atomic_io

app = typer.Typer(
    cls=GroupedCommands, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
app.command("run")(run.run)
app.command("list")(listing.list_workloads)
app.command("doctor")(doctor.doctor)
app.command("report")(report.report)
app.command("compare")(compare.compare)
app.command("submit")(submit.submit)
app.command("status")(status.status)
app.command("cancel")(cancel.cancel)
app.command("synthetic")(synthetic.synthetic)
app.command("reference")(reference.reference)
app.command("check")(check.check)
app.command("history")(history.history)
app.command("import")(importing.import_logs)
app.command("pack")(pack.pack)
app.command("parity")(parity.parity)
app.command("inspect")(inspection.inspect)
app.command("serve")(serve.serve)
app.command("selftest")(selftest.selftest)
app.add_typer(data.app, name="data")
for _command in app.registered_commands:
    _command.callback = _command.callback and expands_paths(_command.callback)
for _command in (*app.registered_commands, *data.app.registered_commands):
    _command.cls = HintingCommand


def _show_version(requested: bool) -> None:
    if requested:
        deliver(f"trainmark {__version__}\n")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Benchmark deep-learning training, offline, with evidence and uncertainty for every number."""


def _exit_with_error(message: str, code: int) -> NoReturn:
    from trainmark.present.document import plain

    print(f"trainmark: {plain(message)}", file=sys.stderr)  # it may quote someone else's file
    sys.exit(code)


def main() -> None:
    """Run the command line, and turn expected errors into a message and an exit code."""
    streams.protect()
    try:
        app(prog_name="trainmark")
    except UserError as error:
        _exit_with_error(str(error), BAD_INPUT)
    except StoppedError as error:
        _exit_with_error(f"{error}.", STOPPED)
    except OSError as error:
        if not atomic_io.is_full(error):
            raise
        _exit_with_error(f"Stopped because a disk is full: {error}. Make room, or move TMPDIR.", STOPPED)
