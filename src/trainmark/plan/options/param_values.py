"""Reads the values of `--param`, and of the key `param` in a plan file or a suite's entry."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from trainmark.plan.files import validation

NAME = r"[A-Za-z_][A-Za-z0-9_-]*"
# The placeholders that trainmark fills in a command, each with what sets it.
BUILT_IN = {name: f"--{name}" for name in ("batch", "precision", "ranks", "hosts", "size", "device", "seed")}
INTERPRETER = "python"  # the worker fills this one


def _name(given: str) -> str:
    if not re.fullmatch(NAME, name := given.strip()):
        raise ValueError(f"'{name:.80}' is not a name. Use letters, digits and underscores, as in width=64.")
    if name in BUILT_IN:
        raise ValueError(f"{name} is one of trainmark's own settings. Give {BUILT_IN[name]}, or rename it.")
    if name == INTERPRETER:
        raise ValueError("{python} stands for the stack's interpreter. Give --stack, or rename it.")
    return name


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"a value of {name} must be a text, a number, true or false.")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError(f"a value of {name} must be one line of text.")
    return text


def _assignment(text: Any) -> tuple[str, str]:
    name, equals, values = str(text).partition("=")
    if not (equals and isinstance(text, str)):
        raise ValueError(f"'{text!s:.80}' is not NAME=VALUE. Write it like width=64, or width=64,128.")
    if other := re.search(rf",\s*({NAME})=", values):
        raise ValueError(f"a comma separates the values of {name}. Give {other[1]} as a param of its own.")
    return name, values


def _by_name(given: Any) -> dict[str, list[str]]:
    """Accept a table, `NAME=a,b`, or a list of such texts. A name that is repeated gets more values."""
    pairs = given.items() if isinstance(given, dict) else map(_assignment, validation.as_list(given))
    found: dict[str, list[str]] = {}
    for key, values in pairs:
        name = _name(key)
        if values in ("", []):
            raise ValueError(f"{name} needs a value, as in {name}=1.")
        texts = [_text(name, value) for value in validation.split_commas(values)]
        found[name] = list(dict.fromkeys([*found.get(name, []), *texts]))
    return found


def _one_each(values: dict[str, list[str]]) -> dict[str, list[str]]:
    for name, given in values.items():
        if len(given) > 1:
            raise ValueError(
                f"a suite fixes one value of {name}. Compare several with --param {name}={','.join(given)}."
            )
    return values


ParamValues = Annotated[dict[str, list[str]], BeforeValidator(_by_name)]
FixedParams = Annotated[ParamValues, AfterValidator(_one_each)]
