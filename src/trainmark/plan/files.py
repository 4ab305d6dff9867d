"""Reads the files that people write, and explains what is wrong with them."""

import codecs
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, model_validator

from trainmark.errors import UserError, suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_FILE_BYTES = 1 << 20

Model = TypeVar("Model", bound=BaseModel)


class Table(BaseModel):
    """A TOML table. Its keys may be in any letter case, with hyphens or underscores."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        str_strip_whitespace=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        table = {}
        for key, value in given.items():
            name = key.strip().lower().replace("-", "_")
            if name not in cls.model_fields:
                raise KeyNameError(key, f"unknown key '{key}'.{suggest(name, cls.model_fields)}")
            if name in table:
                raise KeyNameError(key, f"'{key}' is given twice. Remove one.")
            table[name] = value
        return table


class KeyNameError(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def one_of(known: Sequence[str]) -> BeforeValidator:
    def check(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in known:
            raise ValueError(f"unknown value '{value}'.{suggest(word, known)}")
        return word

    return BeforeValidator(check)


def _no_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false.")
    return value.strip() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def split_commas(value: Any) -> list[Any]:
    """Takes `8`, `"8,16"` and `["8", "16,32"]` alike."""
    pieces = [
        piece for one in as_list(value) for piece in (one.split(",") if isinstance(one, str) else [one])
    ]
    values = [piece.strip() if isinstance(piece, str) else piece for piece in pieces]
    if values and all(piece == "" for piece in values):
        raise ValueError("a value is needed.")
    return [piece for piece in values if piece != ""]


def absolute(name: str, info: ValidationInfo) -> str:
    """A path as typed, made absolute from the folder of the file that it stands in."""
    if not name.strip():
        raise ValueError("a path is needed.")
    base = (info.context or {}).get("base", "")
    return os.path.abspath(os.path.join(base, os.path.expanduser(name.strip())))


Integer = Annotated[int, BeforeValidator(_no_booleans)]
Number = Annotated[float, BeforeValidator(_no_booleans)]


def read_text(path: Path, what: str, most_bytes: int = MOST_FILE_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UserError(
            f"The {what} file {path} cannot be read: {error.strerror}. Check the path."
        ) from error
    if len(data) > most_bytes:
        raise UserError(f"{path} is over {most_bytes >> 20} MB, too large for a {what} file. Check the path.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


def _line_of(text: str, keys: Sequence[str | int]) -> int | None:
    """Finds each key of a path after the one before it. TOML parsers keep no positions."""
    lines, found = text.split("\n"), None
    for before, key in zip(("", *keys), keys, strict=False):
        if isinstance(key, int):  # one of several [[tables]] of a name, or a place in a list
            starts = [
                n
                for n, line in enumerate(lines)
                if re.match(rf"\s*\[\[\s*{re.escape(str(before))}\b", line, re.I)
            ]
            found = starts[key] if key < len(starts) else found
            continue
        name = re.escape(key).replace("_", "[-_]")
        pattern = re.compile(rf"^[^#]*(?<![\w-]){name}\s*[\"']?\s*[=.\]]", re.IGNORECASE)
        found = next((n for n in range(found or 0, len(lines)) if pattern.search(lines[n])), found)
    return None if found is None else found + 1


def validate(
    model: type[Model], given: Mapping[str, Any], base: Path, where: Callable[[list[Any]], str]
) -> Model:
    """`where` names the place of a key for the user."""
    try:
        return model.model_validate(given, context={"base": str(base)})
    except ValidationError as errors:
        first = errors.errors()[0]
        keys = [key for key in first["loc"] if key != "[key]"]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, KeyNameError):
            keys.append(cause.key)
        if cause is not None:
            message = str(cause)
        elif first["type"] == "missing":
            message = "this key is missing. Add it."
        else:
            message = re.sub(r"^\w+ should", "it should", first["msg"].partition(", unable")[0])
            message = re.sub(r"a valid dictionary.*", "a table", message) + f", not {first['input']!r:.60}."
        raise UserError(f"{where(keys)}: {message}") from errors


def from_options(model: type[Model], options: Mapping[str, Any]) -> Model:
    return validate(
        model, options, Path.cwd(), lambda keys: "--" + keys[0].replace("_", "-") if keys else "Options"
    )


def lower_keys(table: Any) -> Any:
    """For a table whose keys are names that the user chose."""
    if not isinstance(table, dict):
        return table
    lowered = {}
    for key, value in table.items():
        if (name := key.strip().lower()) in lowered:
            raise KeyNameError(key, f"'{key}' is given twice. Remove one.")
        lowered[name] = value
    return lowered


def load(model: type[Model], path: Path, what: str) -> Model:
    text = read_text(path, what)
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise UserError(
            f"{path} is not valid TOML: {error}. Correct {line[:80]!r}; "
            'a line reads like key = "text", with plain spaces and straight quotes.'
        ) from error
    if not table:
        raise UserError(f"The {what} file {path} is empty. Check that it was saved.")

    def where(place: list[str | int]) -> str:
        line, keys = _line_of(text, place), [key for key in place if isinstance(key, str)]
        return f"{path}" + (f", line {line}" if line else "") + (f" ({'.'.join(keys)})" if keys else "")

    return validate(model, table, path.absolute().parent, where)
