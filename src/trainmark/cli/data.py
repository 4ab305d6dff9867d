"""The `data` commands: make, convert and info."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from trainmark.cli.help import GroupedCommands
from trainmark.cli.options import given, takes, value_option
from trainmark.cli.output import STOPPED, Format, deliver
from trainmark.errors import UserError

app = typer.Typer(
    cls=GroupedCommands,
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Make, convert and inspect data sets.",
)

_FORMATS = "folder, lmdb, hdf5 or shards."
_MAKE_OPTIONS = {
    "images": value_option("N", "The number of images. [default: 1000]"),
    "gigabytes": value_option("GB", "The approximate size, instead of --images."),
    "classes": value_option("N", "[default: 10]"),
    "side": value_option(
        "PIXELS", "Make square images of this size. [default: about 500 x 375, as in ImageNet]"
    ),
    "seed": value_option("N", "[default: 0]"),
    "to": value_option("FORMAT", f"{_FORMATS} [default: folder]"),
}
Target = Annotated[str, typer.Argument(metavar="TO", help="A path that does not exist yet.")]


def _run_data_task(task: str, format_name: str, **arguments: Any) -> None:
    from trainmark.launch.agents.pool import cache_folder
    from trainmark.launch.local_task import run_local_task
    from trainmark.launch.signals import Stop, StoppedError
    from trainmark.present.progress import image_progress
    from trainmark.present.views.data_contents import CONTENTS
    from trainmark.worker.protocol import Contents

    stop = Stop().listen()
    try:
        with tempfile.TemporaryDirectory() as scratch, image_progress() as progress:
            cache = {"cache": str(cache_folder(None, Path(scratch)))} if "path" in arguments else {}
            contents = run_local_task(Contents, task, stop, progress, **arguments, **cache)
    except StoppedError as error:
        print(f"trainmark: {error}. Nothing was kept.", file=sys.stderr)
        raise typer.Exit(STOPPED) from error
    deliver(CONTENTS.render(contents, format_name))


@app.command()
@takes(_MAKE_OPTIONS)
def make(target: Target, format_name: Format = "text", **options: Any) -> None:
    """Generate JPEG images that cost as much to decode as photographs, in classes that a model can learn."""
    from trainmark.plan.files import validation
    from trainmark.plan.options import data_options

    settings = validation.from_options(data_options.MakeDataOptions, given(options)).model_dump()
    if settings["images"] and settings["gigabytes"]:
        raise UserError("--images and --gigabytes both set the size. Give one of them.")
    settings["images"] = None if settings["gigabytes"] else settings["images"] or 1000
    _run_data_task(
        "make_data", format_name, target=data_options.unused(target), form=settings.pop("to"), **settings
    )


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="FROM", help="Images in any format that --data reads.")],
    target: Target,
    to: Annotated[str, typer.Option(metavar="FORMAT", help=_FORMATS)],
    format_name: Format = "text",
) -> None:
    """Write a data set in another format, with the same pixels and labels. Unreadable images are left out."""
    from trainmark.plan.files import validation
    from trainmark.plan.options import data_options

    form = validation.from_options(data_options.WriteDataOptions, {"to": to}).to
    _run_data_task(
        "convert_data",
        format_name,
        path=data_options.existing(source),
        target=data_options.unused(target),
        form=form,
    )


@app.command()
def info(
    path: Annotated[str, typer.Argument(metavar="PATH", help="Anything that --data reads.")],
    format_name: Format = "text",
) -> None:
    """Decode every image, and show counts, classes, sizes and what cannot be read."""
    from trainmark.plan.options import data_options

    _run_data_task("survey_data", format_name, path=data_options.existing(path))
