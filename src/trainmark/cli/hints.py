"""Answers the usual mistakes on a command line with the option that was meant."""

import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainmark.cli.help import GroupedCommand
from trainmark.cli.options import JOB
from trainmark.errors import UserError
from trainmark.plan.axes import AXES

# Other tools' names, with the options that do the same here. A command offers the first one that it has.
_SYNONYMS = {
    **dict.fromkeys(
        ("gpus", "gpu", "ngpus", "num-gpus", "devices", "np", "nproc", "ntasks", "world-size"), ("ranks",)
    ),
    **dict.fromkeys(("nproc-per-node", "ntasks-per-node"), ("ranks-per-node",)),
    **dict.fromkeys(("nnodes", "num-nodes"), ("nodes",)),
    **dict.fromkeys(("batch", "batch-size", "bs"), ("batch", "batch-size")),
    **dict.fromkeys(("dtype", "amp", "fp16", "bf16"), ("precision",)),
    **dict.fromkeys(("out", "output", "output-dir"), ("out", "output")),
    **dict.fromkeys(("iterations", "iters"), ("steps", "num-iters")),
    **dict.fromkeys(("card", "gpu-type", "gpu-model"), ("gpu",)),
    "hostfile": ("hosts",),
    "queue": ("partition",),
}
_EXAMPLES = {
    "ranks": " It takes the number of devices that train together, such as --ranks 8.",
    "gpu": " It takes the card that --dry-run plans for, such as --gpu h100-sxm.",
    "precision": " It takes fp32, tf32, fp16, bf16 or fp8.",
}
_JOB_OPTIONS = {name.replace("_", "-") for name in JOB} | {"no-exclusive", "scheduler"}
# The words that are plainly an option's value, and no workload's name.
_VALUES = {
    **{name: "|".join(axis.choices) for name, axis in AXES.items() if axis.choices},
    "batch": r"\d+|max",
    **dict.fromkeys(("ranks", "tp", "pp", "ep", "shard", "sequence"), r"\d+"),
    "precision": r"(fp|tf|bf)\d+",
    "strategy": r"(ddp|fsdp|horovod|layerwise|priority|none)([-:].*)?",
    "link_rate": r"[\d.]+[kmg]bit|none",
    "framework": r"(torch|jax|tensorflow)(:.*)?",
    "tuning": "tuned|plain|compiled|max",
    "difference": r"[\d.]+%?",
}


def _unknown_option(command: str, flag: str, known: Collection[str]) -> str:
    name = flag.removeprefix("--").replace("_", "-").lower()
    meant = [name, *_SYNONYMS.get(name, ())]
    if option := next((option for option in meant if option in known), None):
        return f"Use --{option}.{_EXAMPLES.get(option, '')}"
    if command == "run" and (option := next((option for option in meant if option in _JOB_OPTIONS), None)):
        return (
            f"To ask a scheduler for a job, use `trainmark submit --{option}`, which also takes the options "
            "of `run`. To run on hosts that you already have, give --hosts."
        )
    if command == "run" and name in ("model", "workload"):
        return "Name the workload without an option, as in `trainmark run resnet50`."
    close = [option for option in known if len(name) > 2 and option.startswith(name)]
    close = close or difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    listing = f"`trainmark {command} --help` lists the options."
    return f"Did you mean {' or '.join(f'--{option}' for option in close)}?" if close else listing


def _require_commas(words: Sequence[str], is_list: Mapping[str, bool]) -> None:
    """Raise UserError if one of these options has several values with spaces between them."""
    for index, word in enumerate(words):
        flag, has_value, value = word.partition("=")
        pattern = flag in is_list and _VALUES.get(flag[2:].replace("-", "_"))
        following = [*([value] if has_value else []), *words[index + 1 :]]
        if not (pattern and following):
            continue
        values = following[:1]
        for other in following[1:]:
            if os.path.exists(other) or not re.fullmatch(f",|,?({pattern})(,({pattern}))*,?", other.lower()):
                break
            values.append(other)
        if len(values) > 1 and not is_list[flag]:
            raise UserError(f"{flag} takes one value here, and was given {' and '.join(values)}. Choose one.")
        if len(values) > 1:
            joined = ",".join(part for value in values for part in value.split(",") if part)
            raise UserError(f"{flag} takes its values with commas and no spaces. Write {flag} {joined}.")


class HintingCommand(GroupedCommand):
    """A command that explains an unknown option, and a list of values that lacks its commas."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = self.get_params(ctx)
        if not (set(args) & set(ctx.help_option_names) or ctx.resilient_parsing):
            _require_commas(args, {flag: option.multiple for option in options for flag in option.opts})
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # Its class is Click's or Typer's own, depending on Typer's release.
            if type(error).__name__ != "NoSuchOption":
                raise
            command, flag = ctx.command_path.partition(" ")[2], vars(error)["option_name"]
            flags = [known for option in options for known in (*option.opts, *option.secondary_opts)]
            hint = _unknown_option(command, flag, [known[2:] for known in flags if known.startswith("--")])
            raise UserError(f"`{command}` has no option {flag}. {hint}") from error
