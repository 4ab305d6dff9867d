"""The values of --script and --items-per-step, which a suite's entry can have too."""

import os
import re
import shlex
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo

from trainmark.plan.files.validation import absolute
from trainmark.worker.protocol import is_file_name

STEPS = "steps"
MAX_ITEMS_PER_STEP = 10**12
_FACTOR = r"(?:[0-9]{1,13}|\{[A-Za-z_][\w-]*\})"
_ITEMS = re.compile(rf"({_FACTOR}(?:\s*[*/]\s*{_FACTOR})*)(?:\s+([A-Za-z][A-Za-z -]{{0,30}}?)(?:/s)?)?")
_LAUNCHERS = re.compile(r"python[\d.]*|\{python\}|torchrun|accelerate|deepspeed|srun|mpirun")
SHELL_OPERATORS = ("|", "||", "&&", ";", ">", ">>", "<", "2>&1")


def _script_words(value: Any) -> Any:
    """Split a script and its arguments as a shell does, and check that a Python file comes first."""
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"a quote or a backslash is not closed in '{value:.80}'.") from error
    if value == [] or not isinstance(words, list | tuple):
        return words
    example = 'Give the .py file and then its arguments, as in "train.py --epochs 10"'
    first = str(words[0]) if words else ""
    if _LAUNCHERS.fullmatch(os.path.basename(first)):
        raise ValueError(f"trainmark starts the script and its ranks, so leave out {first}. {example}.")
    if not is_file_name(first) or "=" in first.partition("/")[0]:
        raise ValueError(f"'{first:.80}' is not a Python file. {example}. Export any variable beforehand.")
    if operator := next((word for word in words if word in (*SHELL_OPERATORS, "&")), None):
        raise ValueError(f"no shell runs the script, so {operator} means nothing. Its output is in the logs.")
    return words


ScriptWords = Annotated[list[str], BeforeValidator(_script_words)]


class ScriptLine(BaseModel):
    """A value of --script."""

    model_config = ConfigDict(frozen=True)

    words: tuple[str, ...]  # as the user typed them
    folder: str  # in which they were typed


def _script_line(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, dict | ScriptLine) and not info.context:
        return value
    return ScriptLine(words=_script_words(str(value)), folder=absolute(".", info))


def _items(text: str) -> str:
    if not _ITEMS.fullmatch(text):
        raise ValueError(
            f"'{text:.80}' is not a count. Write a whole number or a product, with a unit if you like, "
            'such as 64 or "{batch}*512 tokens".'
        )
    if (word := unit_of(text).split()[0]) in ("k", "m", "thousand", "million"):
        raise ValueError(f"'{word}' would be taken for a unit. Write the number out.")
    if unit_of(text) == STEPS:
        raise ValueError("without it the rate is in steps a second already. Give another unit.")
    return text


Script = Annotated[ScriptLine, BeforeValidator(_script_line)]
ItemsPerStep = Annotated[str, AfterValidator(_items)]


def _parts(items_per_step: str) -> tuple[str, str]:
    found = _ITEMS.fullmatch(items_per_step)
    assert found
    return found[1], (found[2] or "items").strip().lower()


def product_of(items_per_step: str) -> str:
    """Return a value of --items-per-step without its unit."""
    return _parts(items_per_step)[0]


def unit_of(items_per_step: str | None) -> str:
    """Return the unit that a script's rate counts."""
    return _parts(items_per_step)[1] if items_per_step else STEPS


def multiply(product: str) -> int | None:
    """Return the value of a product of whole numbers, or None unless it is a count of at least one."""
    if not re.fullmatch(r"[0-9]{1,13}(\s*[*/]\s*[0-9]{1,13})*", product):
        return None
    value = Fraction(1)
    for operator, digits in re.findall(r"([*/])\s*([0-9]+)", f"*{product}"):
        if not int(digits):
            return None
        value = value * int(digits) if operator == "*" else value / int(digits)
    return int(value) if value.denominator == 1 and value <= MAX_ITEMS_PER_STEP else None
