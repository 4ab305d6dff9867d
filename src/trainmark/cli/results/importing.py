"""The `import` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trainmark.cli import options as shared
from trainmark.cli.options import given, takes, value_option
from trainmark.cli.output import NOT_OK, Format, Full, deliver
from trainmark.cli.results.report import render_report, save_page

_OPTIONS = {
    "workload": Annotated[
        str | None,
        typer.Option("--workload", "--model", metavar="NAME", help="The model, or nccl-tests' collective."),
    ],
    "batch": value_option("N", "The batch of each rank."),
    "ranks": value_option("N", "The devices or workers that trained together."),
    "precision": value_option("P", "fp32, tf32, fp16 or bf16."),
    "framework": value_option("NAME", "Such as torch or tensorflow."),
    "stack": value_option("NAME", "A name for the software that ran."),
    "device_model": value_option("NAME", "Such as 'Tesla V100'. References are found by it."),
    "unit": value_option("NAME", "What a log's items or samples are, such as images."),
    "date": value_option("DATE", "When it ran, for `history`. [default: the log's own, else now]"),
    "column": value_option("NAME", "A table's column of rates."),
    "decimal": value_option("point|comma", "A table's decimal mark, if its numbers are ambiguous."),
}


@takes(_OPTIONS)
def import_logs(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Logs, tables, or folders or archives of them.")
    ],
    out: shared.Out = None,
    full: Full = False,
    format_name: Format = "text",
    **options: Any,
) -> None:
    """Create a run from other tools' results, marked as unverified.

    It reads nccl-tests, torchtitan, Megatron-LM, Hugging Face's Trainer, MLPerf's MLLOG, the serving
    benchmarks of vLLM and SGLang, Horovod's synthetic benchmarks, tf_cnn_benchmarks, Sockeye, MXNet, Caffe,
    milabench, and a CSV of workloads and rates. The options supply only what a log does not say.
    """
    from trainmark.analysis.report import make_report
    from trainmark.importers.registry import read_paths
    from trainmark.importers.runs import supply, write_run
    from trainmark.plan.files import validation
    from trainmark.plan.options.import_options import ImportOptions
    from trainmark.present.progress import PlainProgress
    from trainmark.store.claims import require_free

    settings, say = validation.from_options(ImportOptions, given(options)), PlainProgress().say
    require_free(out)
    folder = write_run(supply(read_paths(paths, settings, say), settings, say), out, settings.date)
    report = make_report(folder.read())
    say(save_page(report))
    deliver(render_report(report, format_name, full))
    raise typer.Exit(0 if report.passed else NOT_OK)
