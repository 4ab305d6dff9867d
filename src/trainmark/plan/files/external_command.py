"""An external command as a workload: the keys of its entry in a suite."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trainmark.plan.files import validation
from trainmark.plan.files.command_metrics import CommandMetrics
from trainmark.plan.files.output_patterns import Figure, Patterns, Take
from trainmark.plan.options.param_values import BUILT_IN, INTERPRETER, NAME
from trainmark.plan.options.script_options import SHELL_OPERATORS, ItemsPerStep, ScriptWords, unit_of
from trainmark.plan.options.types import Command, Line
from trainmark.worker.params import split_params

# The known formats of output, each with the unit that it counts.
FORMATS = {
    "horovod": "images",
    "tf_cnn_benchmarks": "images",
    "sockeye": "samples",
    "mxnet": "samples",
    "caffe": "images",
    "milabench": "items",
    "nccl-tests": "GB",
    "torchtitan": "tokens",
    "megatron": "tokens",
    "hf-trainer": "samples",
    "mllog": "runs",
    "vllm": "tokens",
    "sglang": "tokens",
}
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}")
_KEYS_OF_SCRIPT = ("script", "items_per_step", "command", "folder", "map")


def _no_shell(words: list[str]) -> list[str]:
    if operator := next((word for word in words if word in SHELL_OPERATORS), None):
        raise ValueError(f"""no shell runs the command, so {operator} means nothing. Write bash -c "...".""")
    return words


def _no_placeholder(words: list[str]) -> list[str]:
    if names := [name for word in words for name in _PLACEHOLDER.findall(word) if name in BUILT_IN]:
        raise ValueError(f"{{{names[0]}}} is not filled in here. Put it in the command.")
    return words


def _unit_name(unit: str) -> str:
    return re.sub(r"\s*/\s*s(ec(ond)?)?$", "", unit.lower()) or "items"


Unit = Annotated[Line, AfterValidator(_unit_name)]
MappedWords = Annotated[Command, AfterValidator(_no_shell), AfterValidator(_no_placeholder)]


class ExternalCommand(validation.TomlTable):
    """A command to run as a workload, and how to read its throughput from its output."""

    script: ScriptWords = []  # a command that is a Python file, whose optimizer steps trainmark times
    items_per_step: ItemsPerStep | None = None
    command: Annotated[Command, AfterValidator(_no_shell)] = Field(default=[], validate_default=True)
    folder: str | None = Field(default=None, validate_default=True)  # in which it starts
    map: dict[str, dict[str, MappedWords]] = {}  # by placeholder and value: the words that stand for it
    starts_ranks: bool = False
    format: Annotated[str, validation.one_of(tuple(FORMATS))] | None = None
    rate: Figure | None = None
    rate_per_rank: Figure | None = None
    take: Take = "median"
    loss: Figure | None = None
    sanity: Patterns = []
    forbid: Patterns = []
    unit: Unit | None = None
    metrics: CommandMetrics = Field(default={}, repr=False)
    inference: bool = Field(default=False, repr=False)

    @field_validator("command")
    @classmethod
    def _take_script(cls, words: list[str], info: ValidationInfo) -> list[str]:
        if (script := info.data.get("script")) and words not in ([], script):
            raise ValueError("an entry has a `script` or a `command`. Remove one of them.")
        return script or words

    @field_validator("folder")
    @classmethod
    def _resolve_folder(cls, name: str | None, info: ValidationInfo) -> str | None:
        return validation.absolute(name or ".", info) if name or info.data.get("command") else None

    @model_validator(mode="after")
    def _check_complete(self) -> "ExternalCommand":
        given = [
            name
            for name, model_field in ExternalCommand.model_fields.items()
            if getattr(self, name) != model_field.default
        ]
        if self.script:
            for name in (name for name in given if name not in _KEYS_OF_SCRIPT):
                raise validation.KeyNameError(name, f"trainmark times a script itself. Remove `{name}`.")
            return self
        if self.items_per_step:
            raise validation.KeyNameError("items_per_step", "it is for a script. Add `script`.")
        if given and not self.command:
            raise validation.KeyNameError(
                given[0], f"`{given[0]}` is for an external command. Add `command`."
            )
        if self.command and [self.format, self.rate, self.rate_per_rank].count(None) != 2:
            raise ValueError("a command needs just one of `format`, `rate` and `rate_per_rank`.")
        return self

    @model_validator(mode="after")
    def _check_map(self) -> "ExternalCommand":
        for name, words in self.map.items():
            problems = {
                f"the command has no {{{name}}}. Put it where the words belong.": not self.takes(name),
                "its value is not known beforehand, so it cannot be mapped.": name in ("hosts", INTERPRETER),
                'it maps no value. Write it like { bf16 = "--bf16", fp32 = "" }.': not words,
            }
            for problem in (problem for problem, is_present in problems.items() if is_present):
                raise validation.KeyNameError(("map", name), problem)
        return self

    @property
    def loads_a_server(self) -> bool:
        """Whether it is a serving benchmark, of which each process adds to the load on one server."""
        return self.format in ("vllm", "sglang")

    @property
    def is_inference(self) -> bool:
        return self.inference or self.loads_a_server

    @property
    def counts(self) -> str:
        """The unit that the command's rate counts, such as images."""
        if self.script:
            return unit_of(self.items_per_step)
        return self.unit or FORMATS.get(self.format or "", "items")

    @property
    def script_path(self) -> str:
        """The absolute path of `script`, or an empty text for any other command."""
        path = os.path.expanduser("".join(self.script[:1]))
        return path and os.path.normpath(os.path.join(self.folder or "", path))

    def takes(self, name: str) -> bool:
        """Return whether the command has the placeholder of this name, such as {batch}."""
        return any(name in _PLACEHOLDER.findall(word) for word in self.command)

    @property
    def param_names(self) -> list[str]:
        """The names in braces that a param can fill."""
        names = (name for word in self.command for name in _PLACEHOLDER.findall(word))
        return [name for name in names if name not in (*BUILT_IN, INTERPRETER)]

    def words(self, values: Mapping[str, object]) -> list[str]:
        """Return the command's arguments, with these values in place of the placeholders.

        `values` has the built-in placeholders by name, and a case's params under "params". Any other name in
        braces stays as it is, like awk's {print}.
        """
        texts = {name: str(value) for name, value in values.items() if name in BUILT_IN}
        texts |= split_params(str(values.get("params", "")))
        filled = {name: self.map[name][text] if name in self.map else [text] for name, text in texts.items()}

        def inside_word(found: re.Match[str]) -> str:
            words = filled.get(found[1], [found[0]])
            return words[0] if len(words) == 1 else shlex.join(words)

        arguments = []
        for word in self.command:
            if (whole := _PLACEHOLDER.fullmatch(word)) and whole[1] in filled:
                arguments += filled[whole[1]]
            else:
                arguments.append(_PLACEHOLDER.sub(inside_word, word))
        return arguments

    def scripts(self) -> list[str]:
        """Return the paths of the existing script files that the command names."""
        named = [*(word for word in self.command[:1] if os.sep in word and not os.path.isabs(word))]
        mapped = [word for by_value in self.map.values() for words in by_value.values() for word in words]
        named += [word for word in (*self.command, *mapped) if word.endswith((".py", ".sh"))]
        paths = (os.path.join(self.folder or "", os.path.expanduser(word)) for word in dict.fromkeys(named))
        return [path for path in paths if os.path.isfile(path)]
