"""The values of the axes `strategy` and `link_rate`. Two spellings of one value are equal."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from trainmark.errors import suggest
from trainmark.plan.files.validation import absolute
from trainmark.worker.protocol import is_file_name

# Each with what the number after its name sets, if it takes one.
STRATEGIES = {
    "ddp": "bucket",
    "ddp-fp16": "bucket",
    "fsdp": "least block",
    "horovod": "fusion buffer",
    "horovod-fp16": "fusion buffer",
    "layerwise": None,
    "priority": "slice",
    "priority-dense": "slice",
    "none": None,
}
_MIN_MEGABYTES, _MAX_MEGABYTES = 0.001, 65_536
_BITS = {"k": 1e3, "m": 1e6, "g": 1e9}
_MIN_BITS_PER_SECOND, _MAX_BITS_PER_SECOND = 1e6, 1e12


@dataclass(frozen=True)
class StrategyChoice:
    """A value of --strategy: how ranks exchange gradients, with an optional size in megabytes."""

    name: str = field(compare=False)  # as the user typed it
    definition: str  # a built-in name, or the path of a user's file
    megabytes: float | None = None


@dataclass(frozen=True)
class LinkRate:
    """A value of --link-rate. Its rate is None for links that are not limited."""

    name: str = field(compare=False)
    bits_per_second: float | None = None


DDP = StrategyChoice("ddp", "ddp")
UNSHAPED = LinkRate("none")


def _megabytes(text: str, typed: str) -> float:
    size = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:mi?b)?", text, re.IGNORECASE | re.ASCII)
    if not size or not _MIN_MEGABYTES <= float(size[1]) <= _MAX_MEGABYTES:
        raise ValueError(
            f"in '{typed}', the size must be {_MIN_MEGABYTES} to {_MAX_MEGABYTES} megabytes, as in ddp:1."
        )
    return float(size[1])


def parse_strategy(value: Any, info: ValidationInfo) -> Any:
    """Parse a value such as ddp, ddp:25 or the path of a user's .py file."""
    if isinstance(value, dict | StrategyChoice):
        return value
    typed = str(value).strip()
    name, size = (typed, None) if is_file_name(typed) or ":" not in typed else typed.rsplit(":", 1)
    name = name.strip()
    if not is_file_name(name):
        name, typed = name.lower(), typed.lower()
        if name not in STRATEGIES:
            raise ValueError(
                f"unknown strategy '{name}'.{suggest(name, STRATEGIES)} Your own is the path of a .py file."
            )
        if size is not None and not STRATEGIES[name]:
            raise ValueError(f"{name} takes no size. Write just '{name}'.")
    definition = absolute(name, info) if is_file_name(name) else name
    return StrategyChoice(typed, definition, None if size is None else _megabytes(size, typed))


def parse_link_rate(value: Any) -> Any:
    """Parse a value such as 100mbit, 2.5gbit or none."""
    if isinstance(value, dict | LinkRate):
        return value
    typed = str(value).strip()
    if typed.lower() == UNSHAPED.name:
        return UNSHAPED
    rate = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmg])bit(?:/s)?", typed.lower(), re.ASCII)
    if not rate:  # not even mbps, which is bits to people and bytes to tc
        raise ValueError(f"'{typed}' is not a rate in bits. Write it like 100mbit or 2.5gbit, or none.")
    bits_per_second = float(round(float(rate[1]) * _BITS[rate[2]]))
    if not _MIN_BITS_PER_SECOND <= bits_per_second <= _MAX_BITS_PER_SECOND:
        raise ValueError(f"'{typed}' is out of range. Give 1mbit to 1000gbit.")
    return LinkRate(typed, bits_per_second)


Strategy = Annotated[StrategyChoice, BeforeValidator(parse_strategy)]
Link = Annotated[LinkRate, BeforeValidator(parse_link_rate)]
