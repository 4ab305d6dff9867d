"""Reads the output of an external command with the regular expressions of its suite entry."""

import dataclasses
import math
import re
from collections.abc import Iterable
from pathlib import Path

from trainmark.importers.lines import Bytes, blocks
from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.rank_tags import joined_by_bare_tags
from trainmark.importers.series import Series, thinned
from trainmark.plan.files.external_command import ExternalCommand
from trainmark.store.artifacts.observations import Observation, is_rate

_GROUPED = re.compile(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,}")
_MIXED = (
    "the lines of its ranks run into each other. "
    "Print from one rank only, or print each whole line in one write"
)


def _is_mixed(match: re.Match[str]) -> bool:
    """Return whether the text beside a number appears twice, so that it may be two ranks' numbers joined."""
    text, (start, end) = match.string, match.span()
    if match[1] is None:
        return False
    ahead, behind = text[start : match.start(1)].strip(), text[match.end(1) : end].strip()
    around = text[max(0, start - len(ahead) - 2) : start].rstrip(" "), text[end : end + len(behind) + 2]
    return (len(ahead) > 2 and around[0].endswith(ahead)) or (
        len(behind) > 2 and around[1].lstrip(" ").startswith(behind)
    )


class _Reading:
    """The result of matching a command's patterns against one version of its output."""

    def __init__(self, program: ExternalCommand, texts: Iterable[str]) -> None:
        self._program = program
        self.run = run = ParsedRun(
            "patterns", 1, unit=program.counts, method=program.take, counts_steps=False
        )
        self.seen: set[str] = set()
        self.forbidden: str | None = None
        self.metrics = {name: Series() for name in program.metrics}
        last = None
        for text in texts:
            for last in self._numbers(program.rate or program.rate_per_rank, text):
                run.read(run.readings.count + 1, last)
            for loss in self._numbers(program.loss, text):
                run.note_loss(run.curve.count + 1, loss)
            for name, metric in program.metrics.items():
                for value in self._numbers(metric.pattern, text):
                    self.metrics[name].add(self.metrics[name].count, value)
                    if not math.isfinite(value):
                        run.invalid = run.invalid or f"its {name} is {value}"
            self.seen.update(pattern for pattern in program.sanity if re.search(pattern, text, re.MULTILINE))
            for pattern in program.forbid:
                if not self.forbidden and (found := re.search(pattern, text, re.MULTILINE)):
                    self.forbidden = f"its output has {found[0][:80]!r}, which is forbidden"
        run.finish(last if program.take == "last" and last is not None and not is_rate(last) else None)

    def _numbers(self, pattern: str | None, text: str) -> Iterable[float]:
        run = self.run
        for match in re.finditer(pattern, text, re.MULTILINE) if pattern else ():
            if self._program.starts_ranks and _is_mixed(match):
                run.invalid = run.invalid or _MIXED
                continue
            word = (match[1] or "").strip().rstrip(",;")
            try:
                yield float(word.replace(",", "") if _GROUPED.fullmatch(word) else word)
            except ValueError:
                run.invalid = (
                    run.invalid or f"the pattern '{pattern}' matched {word[:40]!r}, which is not a number"
                )


def read_by_patterns(program: ExternalCommand, log: Path) -> tuple[Observation, set[str]]:
    """Return the observation in one process's log, and the sanity patterns that matched.

    The caller checks sanity, because a pattern may match in the log of another process.
    """
    readings = [_Reading(program, blocks(Bytes(log)))]
    if program.starts_ranks:  # text that looks like MPICH's tags counts as tags if more can then be read
        readings.append(_Reading(program, joined_by_bare_tags(blocks(Bytes(log)))))
    best = max(
        readings,
        key=lambda reading: (
            reading.run.progress
            + len(reading.seen)
            + sum(values.count for values in reading.metrics.values())
        ),
    )
    best.run.invalid = next(
        (reading.forbidden for reading in readings if reading.forbidden), best.run.invalid
    )
    values = {name: best.metrics[name].summary(metric.take) for name, metric in program.metrics.items()}
    metrics = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
    return dataclasses.replace(thinned(best.run.observation(log.name)), metrics=metrics), best.seen
