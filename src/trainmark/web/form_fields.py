"""The kinds of field in the form, and what each says of a wrong value."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from trainmark.plan.options.plan import Plan


class Kind(str, enum.Enum):
    SINGLE = "single"  # one of the options
    MULTIPLE = "multiple"  # any of them
    INTEGER = "integer"
    NUMBER = "number"
    INTEGERS = "integers"
    BATCHES = "batches"


def _listed(item: str) -> str:
    return rf"({item})( *, *({item}))*( *,)?"


# The form of a typed value, and the advice for a value that does not have it.
_TYPED = {
    Kind.INTEGER: (r"-?\d+", "Give one whole number."),
    Kind.NUMBER: (r"-?(\d+\.?\d*|\.\d+)", "Give one number, such as 10 or 0.5."),
    Kind.INTEGERS: (_listed(r"-?\d+"), "Give a whole number, or several with commas between."),
    Kind.BATCHES: (_listed(r"-?\d+|max"), "Give a whole number or max, or several with commas between."),
}
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
_MAX_CHARACTERS = 300


@dataclass(frozen=True)
class Field:
    """An input of the form."""

    name: str
    label: str
    kind: Kind
    options: Sequence[str] = ()

    @property
    def title(self) -> str:
        """The label without its unit or explanation, for use in a sentence."""
        return self.label.partition(",")[0]

    def _typed_problem(self, text: str) -> str | None:
        pattern, advice = _TYPED[self.kind]
        if len(text) > _MAX_CHARACTERS:
            return f"Give at most {_MAX_CHARACTERS} characters."
        if not re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE):
            return advice
        try:
            Plan.model_validate({self.name: text})
        except ValidationError as errors:
            context = errors.errors()[0].get("ctx", {})
            for bound in _BOUNDS.keys() & context:
                return f"Give {_BOUNDS[bound]} {context[bound]:,.0f}."
            cause = str(context.get("error", advice))
            return cause[:1].upper() + cause[1:]
        return None

    def problem(self, values: Sequence[str]) -> str | None:
        """Return what is wrong with the values that a browser posted for this field, or None."""
        for value in filter(None, map(str.strip, values)):
            if self.kind in _TYPED:
                if problem := self._typed_problem(value):
                    return problem
            elif value not in self.options:
                return f"'{value:.40}' is not offered. Choose one of those shown."
        return None


def without_flags(message: str, fields: Sequence[Field]) -> str:
    """Return a message with the fields' titles in place of flags. Other options are the site file's."""
    titles = {field.name: field.title for field in fields}

    def reword(match: re.Match[str]) -> str:
        verb, name, value = match["verb"] or "", match["flag"].replace("-", "_"), match["value"] or ""
        if name not in Plan.model_fields:
            return match[0]
        title = titles.get(name, f"the site file's `{name}`")
        if verb and value:
            return f"{'Set' if verb.istitle() else 'set'} {title} to{value}"
        return f"{verb}{title}{value}"

    flag = r"(?P<verb>\b(?:Add|add|pass|Give) )?(?<![\w-])--(?P<flag>[a-z][a-z-]*)(?P<value> (?:\d+|cpu)\b)?"
    text = re.sub(flag, reword, message.removeprefix("trainmark: "))
    return text[:1].upper() + text[1:] if text.startswith("the site") else text
