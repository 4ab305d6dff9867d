"""torchtitan's training log. Its `tps` is for one device, and every rank may print the same step."""

import math
import re

from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.scanner import COUNT, GAP, NUMBER, Match, Reader, Scan, before, on
from trainmark.importers.series import Series

_TIME_STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:,\d{3})?")
_DEGREES_OF_RANKS = ("pp", "dp_replicate", "dp_shard", "cp", "tp")  # experts are laid over the same ranks


def _time_of(match: Match) -> str:
    found = _TIME_STAMP.search(before(match, 120))
    return found[0] if found else ""


class Torchtitan(Reader):
    signs = (" mfu: ", " device mesh with ")

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan)
        self._reset()

    def _reset(self) -> None:
        self._mfu, self._memory_gib = Series(), 0.0
        self._first: tuple[int, str] | None = None  # the first step, and its loss
        self._step, self._time = 0, ""  # of the latest step
        self._has_start = False

    def _begin(self, match: Match) -> ParsedRun:
        run = self.begin("torchtitan", match, unit="tokens")
        self._reset()
        return run

    def _state(self, **facts: object) -> None:
        if self.run and not self._first:
            self.run.facts.update(facts)

    def _mesh(self, match: Match, ranks: int, degrees: dict[str, int]) -> None:
        """Start a run, unless this is the line of another rank, which may be written late."""
        time = _time_of(match)
        if not self.run or (self.run.has_begun and not (time and time <= self._time)):
            self._begin(match)
        self._state(
            ranks=ranks or None, **{name: degrees[name] for name in ("tp", "pp") if degrees.get(name, 1) > 1}
        )

    @on("Building ", r"\d-D device mesh with [\[(]([\w', ]{0,200})[\])], [\[(]((?:\d{1,6},? ?){0,9})[\])]")
    def _mesh_by_lists(self, match: Match) -> None:
        sizes = [int(size) for size in re.findall(r"\d{1,6}", match[2])]
        self._mesh(match, math.prod(sizes), dict(zip(re.findall(r"\w+", match[1]), sizes, strict=False)))

    @on("Building device mesh with parallelism: ", r"([^\n]{1,200})")
    def _mesh_by_names(self, match: Match) -> None:
        degrees = {name: int(size) for name, size in re.findall(r"(\w+)=(\d{1,6})\b", match[1])}
        self._mesh(match, math.prod(degrees.get(name, 0) for name in _DEGREES_OF_RANKS), degrees)

    @on(" capacity: ", r"([^\n]{1,80}?) with [\d.]{1,12}GiB memory")
    def _device(self, match: Match) -> None:
        self._state(device="GPU", device_model=match[1])

    @on("Model ", r"([\w.-]{1,40}) ([\w.-]{1,40}) size: [\d,]{1,30} total parameters")
    def _model(self, match: Match) -> None:
        self._state(workload=f"{match[1]}-{match[2]}")

    @on("Swapped to Float8Linear")
    def _float8(self, match: Match) -> None:
        self._state(precision="fp8")

    @on(
        "local batch size ",
        rf"({COUNT}), global batch size ({COUNT}),[^\n]{{0,60}} sequence length ({COUNT})",
    )
    def _batch(self, match: Match) -> None:
        self._state(batch=int(match[1]) or None, global_batch=int(match[2]) or None, sequence=int(match[3]))

    @on("Training starts at step ")
    def _start(self, match: Match) -> None:
        self._has_start = True

    def _starts_again(self, step: int, loss: str, time: str) -> bool:
        """Return whether a step belongs to a new run that printed no header."""
        if not self._first or step >= self._step:
            return False
        if time and self._time:
            return step <= self._first[0] and time > self._time
        return step <= self._first[0] and (step, loss) != self._first

    @on(
        "step: ",
        rf" {{0,9}}({COUNT}){GAP}loss:{GAP}({NUMBER})[^\n]{{0,120}}? memory:{GAP}({NUMBER})GiB\S{{0,20}}"
        rf"{GAP}[tw]ps: (\d[\d,]{{0,20}}) [^\n]{{0,60}}?mfu: (?:({NUMBER})%|N/A)",
    )
    def _reading(self, match: Match) -> None:
        step, loss, time, run = int(match[1]), match[2], _time_of(match), self.run
        if not run or self._starts_again(step, loss, time):
            run = self._begin(match)
        if math.isfinite(memory_gib := float(match[3])):
            self._memory_gib = max(self._memory_gib, memory_gib)
        if not -math.inf < float(loss) < 0:  # a stage of a pipeline that has no loss prints a negative one
            run.note_loss(step, float(loss))
        if step <= self._step:
            return
        is_warmup = not self._first and (step == 1 or self._has_start)
        self._first, self._step, self._time = self._first or (step, loss), step, time
        if is_warmup:
            run.progress += 1
            return
        run.read(step, float(match[4].replace(",", "")))
        if match[5]:
            self._mfu.add(step, float(match[5]) / 100)

    @on("Training completed")
    def _end(self, match: Match) -> None:
        if self.run:
            self.run.finish()

    def close(self) -> None:
        if self.run and not (self.run.has_begun or "device_model" in self.run.facts):
            self.run = None  # other trainers describe their device mesh in the same words
        super().close()

    def complete(self, run: ParsedRun) -> None:
        ranks = run.facts.get("ranks") or self.scan.supplied.get("ranks")
        run.scale = ranks or 1
        if not (rate := run.readings.summary("median")):
            run.no_rate = "it logged no step after its warm-up"
            return
        if not ranks:
            run.invalid = run.invalid or (
                f"it has {rate:,g} tokens/s for each device, but not the number of ranks; give --ranks"
            )
        run.metrics.update(rate_per_rank=rate, reserved_memory_bytes=self._memory_gib * 2**30)
        if (mfu := self._mfu.summary("median")) and mfu > 1:
            run.remark("Its MFU is above 100%, so torchtitan assumed a wrong peak. The MFU is left out.")
        elif mfu and run.facts.get("precision") == "fp8":
            run.remark("Its MFU is left out, as torchtitan divided a run in fp8 by the peak of bf16.")
        elif mfu and mfu > 0:
            run.metrics["mfu"] = mfu
