"""MLPerf Training's MLLOG events, and the `:::MLL` form of version 0.6."""

import contextlib
import datetime
import json
from typing import Any

from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.scanner import NUMBER, Match, Reader, Scan, on
from trainmark.importers.series import Series
from trainmark.store.artifacts.observations import RUNS, is_rate

TOOL = "mllog"
_FACTS = {
    "submission_benchmark": "workload",
    "submission_platform": "device_model",
    "global_batch_size": "global_batch",
}
_OPENINGS = ("cache_clear", "init_start", "run_start", "submission_benchmark")
_RANKS_APART_SECONDS = 30  # several ranks may log one event, at about the same time


def _number(value: Any) -> float | None:
    """Return a positive number, which some logs write as a string."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and is_rate(float(value)):
            return float(value)
    return None


def _table(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        table: dict[str, Any] = json.JSONDecoder().raw_decode(text)[0]
        return table
    return {}


class Mllog(Reader):
    signs = (":::MLL",)

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan)
        self._reset()

    def _reset(self) -> None:
        self._start: float | None = None
        self._stop: float | None = None
        self._has_trained = False

    @on(":::MLLOG ", r"(\{[^\n]{1,20000})")
    def _event(self, match: Match) -> None:
        event = _table(match[1])
        if isinstance(key := event.get("key"), str) and (time_ms := _number(event.get("time_ms"))):
            self._handle(match, key, time_ms / 1000, event)

    @on(":::MLL ", rf"({NUMBER}) (\w{{1,60}}): (\{{[^\n]{{1,20000}})")
    def _old_event(self, match: Match) -> None:
        if (event := _table(match[3])) and (time := _number(match[1])):
            self._handle(match, match[2], time, event)

    def _opens_another(self, run: ParsedRun, key: str, time: float) -> bool:
        if self._start is None:
            return self._stop is not None and key in _OPENINGS
        if key in _FACTS and _FACTS[key] not in run.facts:
            return False
        if self._stop is not None:
            return key in _OPENINGS or key in _FACTS
        return key in _OPENINGS and (self._has_trained or abs(time - self._start) > _RANKS_APART_SECONDS)

    def _handle(self, match: Match, key: str, time: float, event: dict[str, Any]) -> None:
        run, value = self.run, event.get("value")
        if not run and key not in (*_OPENINGS, *_FACTS, "run_stop"):
            return
        if not run or self._opens_another(run, key, time):
            run = self.begin(TOOL, match, counts_steps=False)
            self._reset()
        if key == "global_batch_size":
            run.facts[_FACTS[key]] = int(_number(value) or 0) or None
        elif key in _FACTS:
            if isinstance(value, str) and value.isprintable() and "placeholder" not in value.lower():
                run.facts[_FACTS[key]] = value.strip()[:80] or None
        elif key == "run_start":
            self._start = self._start or time
        elif self._stop is not None:
            return
        elif key == "run_stop":
            self._end(run, time, event.get("metadata"))
        elif self._start is not None and key in ("tracked_stats", "throughput", "eval_accuracy"):
            self._has_trained = True
            run.progress += 1
            rate = value.get("throughput") if isinstance(value, dict) else value
            if key != "eval_accuracy" and (rate := _number(rate)):
                run.read(run.readings.count + 1, rate)

    def _end(self, run: ParsedRun, time: float, metadata: Any) -> None:
        status = metadata.get("status") if isinstance(metadata, dict) else None
        self._stop = time
        run.finish()
        if status != "success":
            run.invalid = f"its run_stop has the status {ascii(status)[:40]}, and only a success counts"

    def complete(self, run: ParsedRun) -> None:
        self._measure(run)
        if run.invalid:  # it is a case apart, so that the runs that succeeded still have a result
            run.facts["setting"] = "no success"

    def _measure(self, run: ParsedRun) -> None:
        if "device_model" in self.scan.supplied:  # a platform is a whole system, and no model of device
            run.facts.pop("device_model", None)
        counts_runs = not run.readings.count or self.scan.supplied.get("unit") == RUNS
        run.facts["unit"] = RUNS if counts_runs else "samples"
        if self._start is None or self._stop is None:
            lacking = "run_start" if self._start is None else "run_stop"
            run.invalid = run.invalid or f"it has no {lacking}, so it has no time to train"
            return
        if not is_rate(seconds := self._stop - self._start):
            run.invalid = run.invalid or "its run_stop is not after its run_start"
            return
        with contextlib.suppress(ValueError, OverflowError, OSError):
            started = datetime.datetime.fromtimestamp(self._start).astimezone()
            run.facts["started"] = started.isoformat(timespec="seconds")
        run.metrics["time_to_train_seconds"] = round(seconds, 3)
        if samples := run.readings.summary("median"):
            run.metrics["sample_rate"] = samples
        if counts_runs:
            run.stated, run.facts["basis"] = 1 / seconds, "1 over the time to train"
            run.readings = Series()
