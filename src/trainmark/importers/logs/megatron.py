"""Megatron-LM and its forks, such as Megatron-DeepSpeed, GPT-NeoX and AMD's Primus.

The rate is the global batch over the time of an iteration, which they all print.
"""

import re
from typing import Any

from trainmark.importers.failure_patterns import note_failure
from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.scanner import COUNT, NUMBER, Match, Reader, Scan, before, on
from trainmark.importers.series import Series
from trainmark.store.artifacts.observations import is_rate

_COUNTS = {
    "world_size": "ranks",
    "seq_length": "sequence",
    "micro_batch_size": "micro_batch",
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
}
_PRECISIONS = {"fp16": "fp16", "bf16": "bf16", "fp8": "fp8", "fp8_e4m3": "fp8", "fp8_hybrid": "fp8"}
_ITERATION = re.compile(rf"iteration +({COUNT})/ *({COUNT}) \|")
_PRIMUS_RANK = re.compile(rf"\[rank-{COUNT}/({COUNT})\]")
_FIELD = re.compile(
    r"(global batch size|lm[ _]loss|actual seqlen|number of (?:skipped|nan) iterations|samples/sec)"
    rf": +({NUMBER}) ?\|"
)


class Megatron(Reader):
    signs = ("time per iteration (", "-- arguments --", "seq_len")

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan)
        self._reset()

    def _reset(self) -> None:
        self._arguments: dict[str, Any] = {}
        self._tokens = Series()
        self._step = self._warmup_steps = 0
        self._has_start = self._has_pairs = self._is_done = False
        self._first: tuple[int, float, int] | None = None  # held until the interval of the log is known

    def _begin(self, match: Match) -> ParsedRun:
        if self.run:
            self.close()
            self._reset()
        return self.begin("megatron", match, unit="samples")

    @on("-------- arguments --------")
    def _header(self, match: Match) -> None:
        if not self.run or self.run.has_begun:
            self._begin(match)
        self._has_start = True

    @on(" ....", r"\.{0,60} (\w{1,12})(?=\s)")
    def _argument(self, match: Match) -> None:
        ahead, value = before(match, 120), match[1]
        name = ahead.rpartition(" ")[2]
        if self._step or "config.py" in ahead:  # DeepSpeed's own `world_size` counts only replicas
            return
        if name in _COUNTS and value.isdecimal() and int(value) > (_COUNTS[name] in ("tp", "pp")):
            self._arguments[_COUNTS[name]] = int(value)
        elif name in _PRECISIONS and value not in ("False", "None"):
            if self._arguments.get("precision") != "fp8":
                self._arguments["precision"] = _PRECISIONS[name]
        elif name == "log_avg_skip_iterations" and value.isdecimal():
            self._warmup_steps = int(value)

    @on("initialized with seq_len: ", rf"({COUNT}) world_size: ({COUNT})")
    def _primus_settings(self, match: Match) -> None:
        if self._step:
            self._begin(match)
        self._arguments.update(sequence=int(match[1]), ranks=int(match[2]) or None)

    @on("[before the start of training step]")
    def _start(self, match: Match) -> None:
        self._has_start = self._has_start or not self._step

    def _read(self, run: ParsedRun, step: int, rate: float, sequence: int) -> None:
        run.read(step, rate)
        if is_rate(rate) and sequence > 0:
            self._tokens.add(step, rate * sequence)

    @on("elapsed time per iteration (", rf"(ms|s)\): +({NUMBER})(/{NUMBER})? ?\|(?=([^\n]{{0,1000}}))")
    def _iteration(self, match: Match) -> None:
        ahead = before(match, 400)
        if not (counted := _ITERATION.search(ahead)):
            return
        step, run = int(counted[1]), self.run
        if not run or step < self._step:
            run = self._begin(match)
        if step == self._step:
            return
        fields = {name: float(value) for name, value in _FIELD.findall(ahead + match[4])}
        if not self._step and (rank := _PRIMUS_RANK.search(ahead)):
            self._arguments.setdefault("ranks", int(rank[1]) or None)
        is_first, self._step = not self._step, step
        if step == int(counted[2]) and fields.keys() & {"global batch size", "samples/sec"}:
            self._is_done = True
        run.progress += 1
        if (loss := fields.get("lm loss", fields.get("lm_loss"))) is not None:
            run.note_loss(step, loss)
        if fields.get("number of nan iterations"):
            run.invalid = run.invalid or f"the loss was not finite (NaN or inf) by step {step}"
        if match[3] and not self._has_pairs:  # Primus prints "now/mean" once its warm-up is over
            self._has_pairs, self._first = True, None
            run.readings, self._tokens = Series(), Series()
        if self._first:
            if step < 2 * self._first[0]:
                self._read(run, *self._first)  # it was not the first line of its run
            self._first = None
        if step <= self._warmup_steps or (is_first and (step == 1 or self._has_start)):
            return
        if loss is None and fields.get("number of skipped iterations"):
            run.remark("Iterations that the loss scaler skipped were left out.")
        elif reading := self._reading(run, float(match[2]) / (1000 if match[1] == "ms" else 1), fields):
            if is_first and not match[3]:
                self._first = (step, *reading)
            else:
                self._read(run, step, *reading)

    def _reading(self, run: ParsedRun, seconds: float, fields: dict[str, float]) -> tuple[float, int] | None:
        """Return an iteration's samples a second and the length of its sequences, which is 0 if unknown."""
        if is_rate(fields.get("actual seqlen", 0)):
            self._arguments["sequence"] = int(fields["actual seqlen"])
        sequence = self._arguments.get("sequence", 0)
        if is_rate(batch := fields.get("global batch size", 0)) and is_rate(seconds):
            if run.facts.get("global_batch") not in (None, int(batch)):
                run.remark(
                    "Its global batch changed during the run, and the rate is the median over all of it."
                )
            run.facts["global_batch"] = int(batch)
            return batch / seconds, sequence
        return (fields["samples/sec"], sequence) if "samples/sec" in fields else None

    @on("[after training is done]")
    @on("[exiting program ")
    def _end(self, match: Match) -> None:
        """The first rank prints this and the last one prints the iterations, so they come in any order."""
        self._is_done = bool(self.run)

    @on("exits with return code = ", r"-?\d{1,4}")
    def _launcher_failure(self, match: Match) -> None:
        if self.run:
            note_failure(self.run, f"a rank {match[0]}")

    def complete(self, run: ParsedRun) -> None:
        if self._first:
            self._read(run, *self._first)
        run.facts.update(self._arguments)
        run.is_finished = self._is_done
        run.no_rate = "it logged no iteration with its global batch after the warm-up"
        if not (samples := run.readings.summary("median")):
            return
        run.metrics["sample_rate"] = samples
        unit = self.scan.supplied.get("unit")
        if self._tokens.count == run.readings.count:
            run.metrics["token_rate"] = self._tokens.summary("median") or 0.0
            if unit in (None, "tokens"):
                run.readings, run.facts["unit"] = self._tokens, "tokens"
        elif unit == "tokens":
            run.invalid = (
                run.invalid or "it does not state the length of its sequences, so its unit must be samples"
            )
