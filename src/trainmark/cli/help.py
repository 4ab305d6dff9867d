"""Groups the commands and their options in --help, and adds examples."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

COMMAND_GROUPS = {
    "Measure": ("run", "synthetic", "selftest", "parity"),
    "Batch jobs": ("submit", "status", "cancel"),
    "Results": ("report", "compare", "history", "serve", "inspect"),
    "Check and share": ("reference", "check", "import", "pack"),
    "Prepare": ("doctor", "list", "data"),
}
OPTION_GROUPS = {
    "What to run": "suite skip script items_per_step forward_only size device plan",
    "What to compare": "batch precision ranks tuning strategy link_rate framework cudnn stack data "
    "loader param",
    "Large language models": "tp pp ep shard sequence recompute layers",
    "Dividing the work": "copies global_batch micro_batch ranks_per_node",
    "How long to measure": "quick rounds seconds steps timeout no_interleave seed",
    "Other measurements": "each_host sweep soak profile target_accuracy epochs keep_weights cold scratch",
    "Hosts and network": "site hosts launcher interface rendezvous start_timeout",
    "The batch job": "scheduler nodes time gpus_per_node cores_per_node account partition properties "
    "job_type directive exclusive split wait",
    "Planning and resuming": "dry_run gpu resume retry_failed trust",
    "Results": "out full format_name reference junit",
}
EXAMPLES = {
    "trainmark": {
        "run --quick": "A one-minute look at this machine.",
        "run resnet18 --precision fp32,bf16": "Which is faster, and how surely.",
        "run --help": "The options of a command.",
    },
    "run": {
        "run --quick": "A one-minute look at this machine.",
        "run resnet18 --precision fp32,bf16": "Compare two precisions.",
        'run --script "train.py --lr 0.1"': "Time and verify your own script, unchanged.",
        "run gpt --ranks 1,2,4,8": "Measure scaling.",
        "run llama8b --dry-run --gpu h100-sxm": "Plan for a card, on a login node.",
    },
    "submit": {
        "submit gpt --nodes 2 --ranks 16 --wait": "Train on two nodes, and print the report.",
        "submit --suite accept --nodes 64 --wait": "Pass or fail a cluster.",
    },
    "report": {
        "report RUN --full": "Every section.",
        "report RUN --format html --output run.html": "One page that opens offline.",
    },
    "compare": {"compare before after": "Whether an upgrade changed the rates."},
    "reference": {"reference RUN1 RUN2 RUN3 --output good.toml": "Bounds from three good runs."},
    "check": {"check RUN --reference good.toml": "Exit 1 if a rate is out of bounds."},
    "history": {"history nightly": "All runs under the folder nightly."},
    "import": {"import train.log --out theirs": "Make a run from a log."},
}
_MAX_UNGROUPED = 25


def _write_section(formatter: Any, title: str, rows: list[tuple[str, str]]) -> None:
    if rows:
        with formatter.section(title):
            formatter.write_dl(rows)


def _write_examples(formatter: Any, command: str | None) -> None:
    if examples := EXAMPLES.get(command or ""):
        with formatter.section("Examples"):
            for words, text in examples.items():
                formatter.write(f"  # {text}\n  trainmark {words}\n")


class GroupedCommand(TyperCommand):
    """A command whose help has examples, and its options by topic if it has many."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_examples(formatter, self.name)
        left = {parameter.name: parameter for parameter in self.get_params(ctx)}
        if len(left) <= _MAX_UNGROUPED:
            super().format_options(ctx, formatter)
            return
        arguments = [name for name, parameter in left.items() if parameter.param_type_name == "argument"]
        groups = {"Arguments": arguments, **{title: names.split() for title, names in OPTION_GROUPS.items()}}
        for title, names in {**groups, "Other options": [*left]}.items():
            records = [left.pop(name).get_help_record(ctx) for name in names if name in left]
            _write_section(formatter, title, [*filter(None, records)])


class GroupedCommands(TyperGroup):
    """A program whose help lists its commands by topic, each with its whole summary."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in ({"Commands": [*self.commands]} if ctx.parent else COMMAND_GROUPS).items():
            summaries = ((self.commands[name].help or "").partition("\n")[0] for name in names)
            _write_section(formatter, title, [*zip(names, summaries, strict=True)])
        _write_examples(formatter, None if ctx.parent else "trainmark")
