"""The values that a shell offers. They are looked up only when the shell asks."""

from collections.abc import Callable, Iterable

from trainmark.plan.axes import AXES

_VALUES = {
    **{name: axis.choices for name, axis in AXES.items() if axis.choices},
    "precision": ("fp32", "tf32", "fp16", "bf16", "fp8"),
    "tuning": ("tuned", "plain", "compiled", "max"),
    "framework": ("torch", "jax", "tensorflow", "tensorflow:xla"),
    "size": ("full", "small", "tiny"),
    "device": ("auto", "cpu", "cuda", "xpu", "mps"),
    "suite": ("classic", "modern", "llm", "accept"),
}


def _continued(typed: str, values: Iterable[str]) -> list[str]:
    """Return the ways to finish the last value of a comma list. With none, the shell offers files."""
    before, comma, last = typed.rpartition(",")
    return [before + comma + value for value in values if value.startswith(last)]


def values_of(option: str) -> Callable[[str], list[str]] | None:
    """Return the function that completes an option's value, if its values are known."""

    def complete(incomplete: str) -> list[str]:
        return _continued(incomplete, _VALUES[option])

    return complete if option in _VALUES else None


def workloads(incomplete: str) -> list[str]:
    from trainmark.plan import catalog

    return _continued(incomplete, dict.fromkeys([*catalog.built_in(), *catalog.known_classifiers()]))
