"""A reference file: the values that a device should reach."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from trainmark.plan.files import validation
from trainmark.plan.options.types import Line, Size

SCORE, DEVICES = "score", "devices"
RATE_NAME = "rate"
USUAL_TOLERANCE = 0.05  # on the side where a metric gets worse


def _fraction(value: Any, number: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, str) and (percent := re.fullmatch(r"\s*([-+]?[\d.]{1,30})\s*%\s*", value)):
        return number(percent[1]) / 100
    if abs(fraction := number(value)) > 1:  # such a bound would pass anything, and say nothing
        raise ValueError(f'{fraction:g} would be {fraction:,.0%}. Write a share, like 0.05 or "5%".')
    return fraction


def _below_100_percent(fraction: float) -> float:
    if abs(fraction) >= 1:
        raise ValueError('this would pass any rate or other metric. Write a share, like -0.05 or "-5%".')
    return fraction


Fraction = Annotated[validation.Number, WrapValidator(_fraction)]
Better = Annotated[Literal["higher", "lower"], validation.one_of(("higher", "lower"))]


def plain_name(text: str) -> str:
    """Return a name in a form for matching: normalised Unicode, lower case and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def metric_name(text: str) -> str:
    """Return a metric's name as the table spells it, from any letter case, with hyphens or spaces."""
    return re.sub(r"[ -]", "_", plain_name(text))


class Reference(validation.TomlTable):
    """The value that one metric of one case should have on one model of device."""

    device: Line
    case: Line  # a case's id, a workload that has one case, "score" or "devices"
    metric: Annotated[Line, AfterValidator(metric_name)] = RATE_NAME
    better: Better | None = None  # for a metric that a suite defines
    value: Annotated[validation.Number, Field(gt=0)]
    lower: Annotated[Fraction, AfterValidator(_below_100_percent)] | None = None
    upper: Annotated[Fraction, Field(ge=0)] | None = None
    unit: Line
    size: Size | None = None  # these two identify a score
    suite: Line | None = None

    @model_validator(mode="after")
    def _metric_is_of_a_case(self) -> "Reference":
        if self.metric != RATE_NAME and plain_name(self.case) in (SCORE, DEVICES):
            message = f"'{self.case}' has no metrics. Remove this key, or name a case."
            raise validation.KeyNameError("metric", message)
        return self

    def _below(self, fraction: float) -> float:
        """Return the value reduced by a fraction, whichever sign the fraction was written with."""
        return self.value * (1 - abs(fraction))

    @property
    def bounds(self) -> tuple[float, float | None]:
        """The range that passes where higher is better. It has no upper end unless the entry gives one."""
        usual = 0.0 if plain_name(self.case) == DEVICES else USUAL_TOLERANCE
        low = self._below(usual if self.lower is None else self.lower)
        return low, None if self.upper is None else self.value * (1 + self.upper)

    @property
    def bounds_where_lower_is_better(self) -> tuple[float | None, float]:
        """The range that passes for such a metric. It has no lower end unless the entry gives one."""
        high = self.value * (1 + (USUAL_TOLERANCE if self.upper is None else self.upper))
        return None if self.lower is None else self._below(self.lower), high


class ReferenceFile(validation.TomlTable):
    """The entries of a reference file, of which no two may be for the same thing."""

    reference: Annotated[list[Reference], BeforeValidator(validation.as_list)]

    @model_validator(mode="after")
    def _check_no_duplicates(self) -> "ReferenceFile":
        seen = set()
        for index, entry in enumerate(self.reference):
            key = (*map(plain_name, (entry.device, entry.case, entry.suite or "")), entry.size, entry.metric)
            if key in seen:
                of_metric = "" if entry.metric == RATE_NAME else f" for {entry.metric}"
                message = f"{entry.case} on {entry.device} has two entries{of_metric}. Remove one."
                raise validation.KeyNameError(("reference", index), message)
            seen.add(key)
        return self


def load_references(path: Path, model: type[ReferenceFile] = ReferenceFile) -> list[Reference]:
    """Read a reference file. A subclass of the model can check more, such as the names of its metrics."""
    return validation.load(model, path, "reference").reference


def _literal(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)


def as_toml(
    references: Sequence[Reference], runs: int, verified: bool = True, notes: Sequence[str] = ()
) -> str:
    """Return the text of a reference file with these entries, which were made from `runs` runs."""
    caveat = "" if verified else ", with unverified rates"
    lines = [
        f"# Made by `trainmark reference` from {runs} run{'s' if runs > 1 else ''}{caveat}.",
        "# A result passes from value * (1 + lower) to value * (1 + upper).",
        *(f"# {_literal(note)[1:-1]}" for note in notes),
    ]
    for entry in references:
        fields = entry.model_dump(exclude_defaults=True)
        lines += [
            "",
            "[[reference]]",
            *(f"{key} = {_literal(value)}" for key, value in fields.items()),
        ]
    return "\n".join(lines) + "\n"
