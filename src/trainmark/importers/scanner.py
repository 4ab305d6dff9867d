"""One pass over a log, which hands each line of interest to the reader that knows it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from trainmark.errors import UserError
from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.series import MAX_POINTS, thinned
from trainmark.store.artifacts.observations import Observation

MAX_RUNS = 10_000
_MAX_POINTS_IN_A_FILE = 100_000

# Every repetition is bounded, so that no line takes more than linear time.
COUNT = r"\d{1,12}"
NUMBER = r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,3})?|(?i:nan|inf))"
GAP = r"[ \t]{1,40}"

Match = re.Match[str]
Handler = TypeVar("Handler", bound=Callable[[Any, Match], None])


def whole(decimals: int) -> str:
    """Return a pattern for a number that was not cut off by the end of the file.

    At the very end of a file a number may have lost digits, so there it must have at least `decimals`
    decimals.
    """
    return rf"{NUMBER}(?=[^\d.])|\d{{1,30}}\.\d{{{decimals},30}}|[-+]?(?i:nan|inf)"


def on(start: str, rest: str = "") -> Callable[[Handler], Handler]:
    """Mark a reader's method as the handler of the literal `start` followed by the pattern `rest`.

    The text may be anywhere in a line.
    """

    def mark(method: Handler) -> Handler:
        vars(method).setdefault("rules", []).append((start, re.compile(re.escape(start) + rest, re.ASCII)))
        return method

    return mark


def before(match: Match, max_length: int) -> str:
    """Return up to `max_length` characters that precede the match on its line."""
    start = match.start()
    return match.string[max(0, start - max_length) : start].rpartition("\n")[2]


class Reader:
    """The base class of log readers. A subclass handles one program's lines in methods marked with `on`."""

    # If there are any, the reader costs nothing until a block has one of these texts.
    signs: tuple[str, ...] = ()

    def __init__(self, scan: "Scan") -> None:
        self.scan = scan
        self.run: ParsedRun | None = None

    def begin(self, tool: str, match: Match, **facts: Any) -> ParsedRun:
        """Close the current run, and start a new one at the line of `match`."""
        self.close()
        self.run = self.scan.active = ParsedRun(tool, self.scan.line_of(match), **facts)
        return self.run

    def complete(self, run: ParsedRun) -> None:
        """Fill in what depends on the whole run. Called when all of its lines have been read."""

    def close(self) -> None:
        """Complete the current run, if there is one, and pass its observation to the scan."""
        if self.run:
            self.complete(self.run)
            self.scan.collect(self.run.observation(self.scan.source))
            self.run = None

    def rules(self) -> list[tuple[str, re.Pattern[str], Callable[[Match], None]]]:
        """Return (literal start, pattern, handler) for each rule of this reader."""
        return [
            (start, pattern, getattr(self, name))
            for name, method in vars(type(self)).items()
            for start, pattern in getattr(method, "rules", ())
        ]


class Scan:
    """One pass over one log with a set of readers."""

    def __init__(self, source: str, readers: Sequence[type[Reader]], supplied: Mapping[str, Any]) -> None:
        """`supplied` is what the user knows of the runs, for a reader that needs it to make a rate."""
        self.source, self.supplied = source, supplied
        self.active: ParsedRun | None = None  # the run that began last, in any format
        self.header: dict[str, Any] = {}  # facts that were printed ahead of their run
        self.has_two_models = False  # those facts named one model, and then another
        self._readers = [make(self) for make in readers]
        self._found: list[Observation] = []
        self._line, self._counted = 1, 0
        self._points, self._max_points = 0, MAX_POINTS

    def line_of(self, match: Match) -> int:
        """Return the line number of a match. Matches must be passed in order."""
        self._line += match.string.count("\n", self._counted, match.start())
        self._counted = max(self._counted, match.start())
        return self._line

    def place_of(self, run: ParsedRun) -> str:
        """Return a short name for where a run begins. No other run of an import is likely to have it."""
        return f"from {os.sep.join(self.source.split(os.sep)[-2:])}:{run.line}"

    def take_header(self) -> dict[str, Any]:
        """Return the facts that were printed before a run, and clear them."""
        header, self.header, self.has_two_models = self.header, {}, False
        return header

    def collect(self, observation: Observation) -> None:
        """Store a run's observation, and thin all stored ones if they have too many points in total."""
        if len(self._found) == MAX_RUNS:
            raise UserError(f"{self.source} holds more than the limit of {MAX_RUNS:,} runs. Split the file.")
        self._found.append(latest := thinned(observation, self._max_points))
        self._points += len(latest.readings) + len(latest.curve)
        while self._points > _MAX_POINTS_IN_A_FILE:
            self._max_points //= 2
            self._found = [thinned(kept, self._max_points) for kept in self._found]
            self._points = sum(len(kept.readings) + len(kept.curve) for kept in self._found)

    def withdraw(self, tool: str, lines: Collection[int]) -> None:
        """Forget this tool's runs that begin at these lines, so that they can be collected anew."""
        self._found = [kept for kept in self._found if kept.tool != tool or kept.line not in lines]

    def run(self, blocks: Iterable[str]) -> list[Observation]:
        """Scan the text, and return its observations in order of line.

        Searching for each rule's literal start is far faster than one combined pattern, or a loop over lines.
        """
        every_rule = [rule for reader in self._readers for rule in reader.rules()]
        handlers = {id(pattern): handler for _, pattern, handler in every_rule}
        rules = [rule for reader in self._readers if not reader.signs for rule in reader.rules()]
        waiting = [reader for reader in self._readers if reader.signs]
        letters = {letter for start, _, _ in every_rule for letter in start}
        letters.update(letter for reader in waiting for sign in reader.signs for letter in sign)
        for text in blocks:
            absent = {letter for letter in letters if letter not in text}  # far quicker to find than a word
            for reader in [*waiting]:
                if any(absent.isdisjoint(sign) and sign in text for sign in reader.signs):
                    waiting.remove(reader)
                    rules[:0] = reader.rules()  # where two rules match at one place, the first counts
            present = [pattern for start, pattern, _ in rules if absent.isdisjoint(start) and start in text]
            matches = [match for pattern in present for match in pattern.finditer(text)]
            matches.sort(key=re.Match.start)
            consumed = 0
            for match in matches:
                if match.start() >= consumed:
                    consumed = match.end()
                    handlers[id(match.re)](match)
            self._line, self._counted = self._line + text.count("\n", self._counted), 0
        for reader in self._readers:
            reader.close()
        return sorted(self._found, key=lambda observation: observation.line)
