"""Fields of a result that are large and seldom looked at, such as curves.

In a stored summary such a field is a string of JSON, and it stays one in memory until it is used. As objects,
these fields would be two thirds of the memory of a fleet's report.
"""

import functools
import json
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic_core import core_schema

from trainmark.store import records

T = TypeVar("T")
NOT_IN_JSON = "not in JSON"  # in the metadata of a field that only sentences use
_decoded = functools.lru_cache(maxsize=16)(records.decode)


class Deferred:
    """A value that is decoded from its JSON whenever it is used."""

    __slots__ = ("_kind", "text")

    def __init__(self, kind: Any, text: str) -> None:
        self._kind, self.text = kind, text

    @property
    def value(self) -> Any:
        return _decoded(self._kind, self.text.encode())

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.value

    def __len__(self) -> int:
        return len(self.value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == other)

    def __repr__(self) -> str:
        return repr(self.value)


class _DeferredSequence(Deferred, Sequence[Any]):
    __slots__ = ()


class _DeferredMapping(Deferred, Mapping[str, Any]):
    __slots__ = ()


class _Marker:
    @staticmethod
    def __get_pydantic_core_schema__(kind: Any, handler: Any) -> core_schema.CoreSchema:
        deferred = _DeferredMapping if typing.get_origin(kind) is Mapping else _DeferredSequence
        make = functools.partial(deferred, kind)
        return core_schema.no_info_after_validator_function(make, core_schema.str_schema())


Bulky = Annotated[T, _Marker]  # of a Sequence or a Mapping


@functools.cache
def _bulky_fields(kind: type) -> list[str]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return [name for name, hint in hints.items() if _Marker in getattr(hint, "__metadata__", ())]


def _fields_of(record: Any) -> dict[str, Any]:
    fields: dict[str, Any] = vars(record)
    names = _bulky_fields(record.__class__)
    return {**fields, **{name: encode(fields[name]) for name in names}} if names else fields


def encode(record: Any) -> str:
    """Return a record as one line of JSON, which `records.decode` reads with these fields deferred."""
    return json.dumps(record, default=_fields_of, separators=(",", ":"), check_circular=False)
