"""NVIDIA's nccl-tests. Each size is a result, named and sized like trainmark's own probe."""

import dataclasses
import math
import os
import re
from dataclasses import dataclass

from trainmark.errors import UserError
from trainmark.importers.failure_patterns import note_failure
from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.scanner import COUNT, GAP, MAX_RUNS, NUMBER, Match, Reader, Scan, before, on
from trainmark.store.artifacts.observations import NCCL_TESTS, Observation, is_rate

_CUT_INTO_PARTS = ("allgather", "reducescatter", "alltoall", "gather", "scatter", "hypercube")
_WHOLE = ("broadcast", "reduce", "sendrecv")
_IN_PLACE = ("allreduce", "broadcast")  # as the probes of these names work
_PART_BYTES = 16  # a rank's part is rounded down to this
_REST_OF_ROW = r"\w{0,8}(?= ([^\n]{0,400}))"
_SIZE_AND_COUNT = re.compile(r"(?:^|[\s:])(\d{1,15}) +\d{1,15} *$")
_TIME_STAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d\S{0,20}\s*$")
_CELL = re.compile(rf"{NUMBER}|N/A")


@dataclass(frozen=True)
class _Timing:
    microseconds: float
    algbw: float
    busbw: float


@dataclass(frozen=True)
class _Row:
    line: int
    size_bytes: int
    options: list[str]  # its type, operation and root, where they are not those of the probes
    out_of_place: _Timing
    in_place: _Timing


def collective_name(text: str) -> str:
    """Return the probe's spelling of a name such as `build/all_reduce_perf_mpi`."""
    return re.sub(r"[_-]", "", os.path.basename(text).lower().partition("_perf")[0])


def _factor(collective: str | None, ranks: int | None) -> float | None:
    """Return a collective's bus bandwidth over its algorithm bandwidth, if that is known."""
    if collective in _WHOLE:
        return 1.0
    if not ranks or collective not in ("allreduce", *_CUT_INTO_PARTS):
        return None
    return (2 if collective == "allreduce" else 1) * (ranks - 1) / ranks


def _fits(factor: float, timing: _Timing) -> bool:
    return abs(timing.algbw * factor - timing.busbw) <= 0.016 + 0.002 * timing.busbw


def _kilobytes(size_bytes: int, parts: int) -> int | None:
    """Return the `--batch` at which a probe moves exactly this size, if there is one."""
    for asked in (1 << (size_bytes - 1).bit_length(), math.ceil(size_bytes / 1024) * 1024):
        moved = asked if parts == 1 else asked // parts // _PART_BYTES * _PART_BYTES * parts
        if asked >= 1024 and size_bytes in (asked, moved):
            return asked // 1024
    return None


class NcclTests(Reader):
    signs = ("# nThread ", "busbw", "Collective test starting")

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan)
        self._reset()

    def _reset(self) -> None:
        self._rows: list[_Row] = []
        self._columns: list[str] = []  # of one placement
        self._groups: dict[str, int] = {}  # the number of ranks in each
        self._models: set[str] = set()
        self._has_options = False

    def _begin(self, match: Match) -> ParsedRun:
        return self.begin(NCCL_TESTS, match, unit="GB", counts_steps=False)

    @on("# Collective test starting: ", r"(\S{1,300})")
    def _name(self, match: Match) -> None:
        run = self._begin(match)
        if _factor(name := collective_name(match[1]), 2):  # a program can be renamed
            run.facts["workload"] = name

    @on("# nThread ", r"\d[^\n]{0,300}?validation: (\d)")
    def _options(self, match: Match) -> None:
        run = self.run if self.run and not (self._has_options or self._columns) else self._begin(match)
        self._has_options = True
        if match[1] == "0":
            run.remark("nccl-tests did not check its results, as validation was off.")

    @on(
        " Rank ",
        rf" {{0,9}}{COUNT}(?: Group +({COUNT}))? Pid[^\n\[]{{1,200}}\[[^\n\]]{{1,40}}\] ([^\n]{{1,80}})",
    )
    def _device(self, match: Match) -> None:
        if self.run and not self._columns and len(self._groups) < MAX_RUNS:
            self._groups[match[1] or ""] = self._groups.get(match[1] or "", 0) + 1
            self._models = set(sorted({*self._models, match[2].strip()})[:8])

    @on(" size ", rf" {{0,40}}count{GAP}type[a-z ]{{1,60}}?((?:cpu)?time{GAP}algbw{GAP}busbw[^\n]{{1,300}})")
    def _column_names(self, match: Match) -> None:
        if not self.run or self._columns:
            self._begin(match)
        names = match[1].replace("timestamp", "").split()
        self._columns = names[: max(4, len(names) // 2)]

    @on(" float", _REST_OF_ROW)
    @on(" half", _REST_OF_ROW)
    @on(" double", _REST_OF_ROW)
    @on(" bf", _REST_OF_ROW)
    @on(" int", _REST_OF_ROW)
    @on(" uint", _REST_OF_ROW)
    @on(" f8e", _REST_OF_ROW)
    @on(" fp8", _REST_OF_ROW)
    def _row(self, match: Match) -> None:
        run, width = self.run, len(self._columns)
        if not (
            run and width and not run.is_finished and (size := _SIZE_AND_COUNT.search(before(match, 60)))
        ):
            return
        words = _TIME_STAMP.sub("", match[1]).split()
        labels, cells = words[: -2 * width], words[-2 * width :]
        timings = self._timings(int(size[1]), cells) if len(labels) <= 2 else None
        if not timings:
            run.remark(
                "Rows that are cut off, or broken by other output such as NCCL_DEBUG's, were left out."
            )
            return
        run.progress += 1
        if self._columns[3:4] == ["#wrong"] and {cells[3], cells[width + 3]} - {"0", "N/A"}:
            run.invalid = run.invalid or f"nccl-tests found wrong values at {int(size[1]):,} bytes"
        if len(self._rows) == MAX_RUNS:
            raise UserError(f"{self.scan.source} holds more than the limit of {MAX_RUNS:,} sizes. Split it.")
        options = [
            f"root {word}" if word.isdigit() else word
            for word in (match[0].strip(), *labels)
            if word not in ("float", "sum", "none", "-1", "0")
        ]
        if int(size[1]):
            self._rows.append(_Row(self.scan.line_of(match), int(size[1]), options, *timings))

    def _timings(self, size_bytes: int, cells: list[str]) -> list[_Timing] | None:
        """Return the timings of both placements, or None if the cells are not those of a whole row."""
        width = len(self._columns)
        halves = [cells[:width], cells[width:]]
        if len(cells) < 2 * width or not all(map(_CELL.fullmatch, cells)):
            return None
        if any("N/A" in half[:3] for half in halves):
            return None
        timings = [_Timing(*map(float, half[:3])) for half in halves]
        is_sound = all(
            is_rate(timing.microseconds)
            and (
                self._columns[0] == "cputime"
                or abs(size_bytes / timing.microseconds / 1e3 - timing.algbw) <= 0.01 + 0.06 * timing.algbw
            )
            for timing in timings
        )
        return timings if is_sound else None

    @on("# Out of bounds values", rf"{GAP}: ({COUNT}) ")
    def _end(self, match: Match) -> None:
        if run := self.run:
            if int(match[1]):
                run.invalid = run.invalid or "nccl-tests found wrong values"
            run.finish()
            if self.scan.active is run and not run.invalid:
                self.close()  # a later error is another program's

    @on("Test NCCL failure")
    @on("Test CUDA failure")
    def _failure(self, match: Match) -> None:
        if self.run and not self.run.is_finished:
            text = match.string[match.start() : match.start() + 200].partition("\n")[0]
            note_failure(self.run, text, is_fatal=True)

    def _identify(self, run: ParsedRun, ranks: int | None) -> float | None:
        """Name the run's collective where the log or the user does, and return its factor if known."""
        timings = [row.out_of_place for row in self._rows]
        candidates = {_factor(name, ranks) for name in ("allreduce", "allgather", "broadcast")}
        fitting = [factor for factor in candidates if factor and all(_fits(factor, one) for one in timings)]
        if "workload" not in run.facts and len(fitting) == 1 and fitting[0] > 1:
            run.facts["workload"] = "allreduce"
            run.remark(
                "The log does not name its collective, but only all_reduce has its ratio of bandwidths."
            )
        given = collective_name(self.scan.supplied.get("workload") or "")
        if "workload" not in run.facts and _factor(given, 2):
            run.facts["workload"] = given
        factor = _factor(run.facts.get("workload"), ranks)
        if factor and not all(_fits(factor, timing) for timing in timings):
            run.invalid = run.invalid or (
                f"its busbw is not {factor:.4g} times its algbw, as that of {run.facts['workload']} "
                f"on {ranks} ranks would be"
            )
        if not (run.facts.get("workload") or given):
            run.remark(
                "The log does not name its collective. To compare it with a probe, import it with "
                "--workload allreduce, allgather, reducescatter, alltoall, broadcast or sendrecv."
            )
        return factor or (fitting[0] if len(fitting) == 1 else None)

    def _bus_rate(self, row: _Row, timing: _Timing, factor: float | None) -> float:
        """Return the bus bandwidth. Below 1 GB/s its two decimals are coarse, so it comes from the time."""
        if timing.busbw >= 1 or not factor or self._columns[0] == "cputime":
            return timing.busbw
        return row.size_bytes / timing.microseconds / 1e3 * factor

    def _of_row(
        self, run: ParsedRun, row: _Row, ranks: int | None, factor: float | None
    ) -> Observation | None:
        name = run.facts.get("workload")
        timing = row.in_place if name in _IN_PLACE else row.out_of_place
        run.stated = self._bus_rate(row, timing, factor)
        if run.stated == 0 and not run.invalid:
            return None
        batch = _kilobytes(row.size_bytes, (ranks or 1) if name in _CUT_INTO_PARTS else 1)
        settings = [*([] if batch else [f"{row.size_bytes} B"]), *row.options]
        if len(self._groups) > 1:
            settings.append(f"{len(self._groups)} groups")
        if not (name or self.scan.supplied.get("workload")):  # unnamed collectives must not become rounds
            settings.append(self.scan.place_of(run))
        run.metrics = {
            "out_of_place_rate": self._bus_rate(row, row.out_of_place, factor),
            "in_place_rate": self._bus_rate(row, row.in_place, factor),
            **({"call_seconds": timing.microseconds / 1e6} if self._columns[0] == "time" else {}),
        }
        return dataclasses.replace(
            run.observation(self.scan.source),
            line=row.line,
            batch=batch,
            setting=", ".join(settings) or None,
            rate_is_stated=run.stated == timing.busbw,
            basis=f"{'in' if name in _IN_PLACE else 'out of'} place, "
            + ("as stated" if run.stated == timing.busbw else "from its time"),
        )

    def close(self) -> None:
        if run := self.run:
            if self._groups:
                run.facts.update(
                    ranks=min(self._groups.values()),
                    device="GPU",
                    device_model=" + ".join(sorted(self._models)),
                )
            ranks = run.facts.get("ranks") or self.scan.supplied.get("ranks")
            if ranks == 1:
                run.invalid = run.invalid or "it ran on one rank, so nothing crossed a link"
            factor = self._identify(run, ranks) if self._rows else None
            found = [one for row in self._rows if (one := self._of_row(run, row, ranks, factor))]
            run.stated = None
            for observation in found or [run.observation(self.scan.source)]:
                self.scan.collect(observation)
        self.run = None
        self._reset()
