"""The regular expressions with which a suite reads a command's output."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, StringConstraints

from trainmark.plan.files import validation


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"'{text}' is not a regular expression: {error}.") from error
    if not text:
        raise ValueError("an empty pattern matches any output. Write what must be there.")
    return text


def _with_a_group(text: str) -> str:
    if re.compile(text).groups != 1:
        raise ValueError(rf"'{text}' needs one pair of brackets, around the number, as in 'rate: (\S+)'.")
    return text


Pattern = Annotated[str, StringConstraints(strip_whitespace=False), AfterValidator(_pattern)]
Patterns = Annotated[list[Pattern], BeforeValidator(validation.as_list)]
Figure = Annotated[Pattern, AfterValidator(_with_a_group)]
Take = Annotated[str, validation.one_of(("median", "mean", "last"))]  # of several matches
