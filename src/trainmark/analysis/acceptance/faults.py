"""What a check finds wrong with a host, and what it could not look at."""

from dataclasses import dataclass

UNCLEAR = "unclear"  # in place of a fault's kind, for a low rate that noise could explain


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a host."""

    host: str
    kind: str  # the host's status, if this is its first fault
    part: str  # what to look at, such as "device 3 (GPU-1a2b)", "mlx5_2 port 1" or "uplink"
    text: str  # what was found
    drains: bool = True  # False if the host shares the fault with others, as it does a switch's


@dataclass(frozen=True, kw_only=True)
class CaseFault(Fault):
    """A fault that one case shows: it failed, or its rate is low."""

    case: str
    workload: str
    has_failed: bool = False
    device: int | None = None  # the copy that shows it, unless that is the host's own rate
    ratio: float | None = None  # of its rate to the usual one


@dataclass(frozen=True)
class NotChecked:
    """A check that could not be made, which is therefore not passed."""

    what: str
    reason: str
    hosts: str = ""  # as a host list, or empty for all
