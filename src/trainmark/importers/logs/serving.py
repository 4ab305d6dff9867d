"""The serving benchmarks of vLLM and SGLang: their printed tables, and the JSON that they save.

Both forms are read key by key, as a result with its details is one line of any length.
"""

import contextlib
import datetime
import re

from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.scanner import NUMBER, Match, Reader, Scan, on

# The name of each metric, by its key in JSON.
_LATENCIES = {
    f"{key}_{latency}_ms": f"{latency}_seconds_{statistic}"
    for latency in ("ttft", "tpot")
    for key, statistic in {"mean": "mean", "median": "p50", "p99": "p99"}.items()
}
# The key in JSON of each line of the table.
_LABELS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Maximum request concurrency": "max_concurrency",
    "Max request concurrency": "max_concurrency",
    "Max reqeuest concurrency": "max_concurrency",  # as SGLang once spelled it
    "Request rate configured (RPS)": "request_rate",
    "Burstiness factor": "burstiness",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "Request throughput (req/s)": "request_throughput",
    "Request goodput (req/s)": "request_goodput",
    "Output token throughput (tok/s)": "output_throughput",
    **{f"{key.split('_')[0].capitalize()} {key.split('_')[1].upper()} (ms)": key for key in _LATENCIES},
}
_TEXT_KEYS = ("date", "backend", "model_id", "model_path", "ramp_up_strategy")
_KEYS = "|".join(
    dict.fromkeys([*_LABELS.values(), *_TEXT_KEYS, "num_prompts", "ramp_up_start_rps", "ramp_up_end_rps"])
)
_ARGUMENTS = {"model": "model_id", "num_prompts": "num_prompts", "goodput": "limits"}
_ARGUMENT = re.compile(r"[( ](model|num_prompts|goodput)=('[^']{1,200}'|\d{1,12}|\[[^\]]{1,200}\])")
_UNSET = ("None", "null", "not set")


def _about(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


class Serving(Reader):
    signs = ("request_rate", '"completed":', "Traffic r", "Serving Benchmark Result")

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan)
        self._values: dict[str, str] = {}
        self._is_json = False

    def close(self) -> None:
        super().close()
        self._values, self._is_json = {}, False

    def _confirm(self, match: Match) -> ParsedRun:
        """Return the run. Other programs print some of the same keys, so those alone start none."""
        if self.run:
            return self.run
        values, is_json = self._values, self._is_json
        run = self.begin("vllm", match, unit="tokens", counts_steps=False, is_inference=True)
        self._values, self._is_json = values, is_json
        return run

    def _open(self) -> None:
        """Take a line that comes ahead of a result, and so ends an earlier one."""
        if "completed" in self._values or self._is_json:
            self.close()

    @on("Namespace(", r"(?=[^\n]{0,10000}? request_rate=)([^\n]{0,20000})")
    def _arguments(self, match: Match) -> None:
        if "num_prompts=" in match[1]:
            self.close()
            for name, value in _ARGUMENT.findall(f" {match[1]}"):
                self._values[_ARGUMENTS[name]] = value.strip("'")

    @on("Traffic request rate:", rf" {{1,40}}({NUMBER}|trace)(?=\s)")
    def _request_rate(self, match: Match) -> None:
        self._open()
        self._confirm(match)
        self._values["request_rate"] = match[1]

    @on("Traffic ramp-up strategy: ", r"(\w{1,20})")
    def _ramp(self, match: Match) -> None:
        self._open()
        self._confirm(match)
        self._values["ramp_up_strategy"] = match[1]

    @on("Will increase RPS from ", r"(\d{1,9}) to (\d{1,9})")
    def _ramp_ends(self, match: Match) -> None:
        self._values.update(ramp_up_start_rps=match[1], ramp_up_end_rps=match[2])

    @on(" Serving Benchmark Result ")
    def _title(self, match: Match) -> None:
        self._open()
        self._confirm(match).progress += 1

    @on(":", rf" {{1,40}}({NUMBER}|None|not set)(?=\s)")
    def _line(self, match: Match) -> None:
        if self.run and not self._is_json:
            start = match.start()
            ahead = match.string[max(0, start - 40) : start]
            if key := next((key for label, key in _LABELS.items() if ahead.endswith(label)), None):
                self._values.setdefault(key, match[1])
                self.run.progress += 1

    @on('"', rf'({_KEYS}):?":\s{{0,9}}(?:"([^"\\\n]{{0,200}})"|({NUMBER}|Infinity|null)(?=[\s,}}]))')
    def _key(self, match: Match) -> None:
        key = match[1]
        if not self._is_json or (key in self._values and key != "model_path"):
            self.close()
        self._is_json = True
        self._values[key] = match[2] or match[3] or ""
        if {"completed", "output_throughput"} <= self._values.keys():
            self._confirm(match)

    @on('"errors":', r'\s{0,9}\[(?:\s{0,40}"",){0,200000}\s{0,40}"(?!")')
    def _errors(self, match: Match) -> None:
        """Note that the list of each request's error has one that is not empty."""
        self._values["has_errors"] = "1"

    def _number(self, key: str) -> float | None:
        with contextlib.suppress(KeyError, ValueError):
            return value if 0 <= (value := float(self._values[key])) < 1e30 else None
        return None

    def _load(self, run: ParsedRun, requests: float) -> str:
        """Describe the load. Two results are rounds of one case only if this text is the same."""
        values, parts = self._values, [f"{requests:.0f} requests"] if requests else []
        if values.get("ramp_up_strategy", "null") != "null":
            ends = (values.get(f"ramp_up_{end}_rps", "?") for end in ("start", "end"))
            parts.append(f"a {values['ramp_up_strategy']} ramp of {' to '.join(ends)} a second")
        elif rate := self._number("request_rate"):
            parts.append(f"{rate:g} a second")
        elif values.get("request_rate") == "trace":
            parts.append("timed by a trace")
        elif "request_rate" not in values and "failed" not in values:
            # The releases of vLLM that count failed requests also print any limit on the load.
            run.remark("The log does not state its load, so it is a case of its own, and is not compared.")
            parts.append(self.scan.place_of(run))
        if (burstiness := self._number("burstiness")) not in (None, 1):
            parts.append(f"burstiness {burstiness:g}")
        if concurrency := self._number("max_concurrency"):
            parts.append(f"{concurrency:.0f} at once")
        tokens = [self._number(f"total_{side}_tokens") for side in ("input", "output")]
        if (completed := self._number("completed")) and tokens[0] and tokens[1]:
            parts.append(
                f"about {_about(tokens[0] / completed)} tokens in and {_about(tokens[1] / completed)} out"
            )
        return ", ".join(parts)

    def _check_requests(self, run: ParsedRun, completed: float) -> float:
        """Make a run with failed requests invalid, and return the number of requests that were sent."""
        failed, asked = self._number("failed"), self._number("num_prompts")
        if failed is None and asked:
            failed = max(0, asked - completed)
        if failed or not completed or "has_errors" in self._values:
            how_many = (
                f"{failed:,.0f} of its {failed + completed:,.0f}"
                if failed
                else "some of its"
                if completed
                else "all of its"
            )
            run.invalid = f"{how_many} requests failed, so its figures cover only the others"
        elif failed is None:
            run.remark("The log does not say how many requests were sent, so some may have failed.")
        return completed + (failed or 0)

    def _read_metrics(self, run: ParsedRun) -> None:
        for key, name in _LATENCIES.items():
            if milliseconds := self._number(key):  # 0 stands for a server that does not stream
                run.metrics[name] = milliseconds / 1000
        if requests := self._number("request_throughput"):
            run.metrics["request_rate"] = requests
        if (goodput := self._number("request_goodput")) is not None:
            run.metrics["goodput"] = goodput
            if limits := sorted(re.findall(r"(\w+):([\d.]+)", self._values.get("limits", ""))):
                within = " and ".join(f"{name} {limit} ms" for name, limit in limits)
                run.facts["metric_units"] = {"goodput": f"requests/s within {within}"}
            else:
                run.remark(
                    "The log does not state the limits of its goodput. Compare it only under the same."
                )

    def complete(self, run: ParsedRun) -> None:
        values, rate = self._values, self._number("output_throughput")
        if "total_output_tokens_retokenized" in values:
            run.tool = "sglang"
        if (model := values.get("model_id") or values.get("model_path")) not in (None, "", *_UNSET):
            run.facts["workload"] = model
        with contextlib.suppress(KeyError, ValueError, OverflowError, OSError):
            ended = datetime.datetime.strptime(values["date"], "%Y%m%d-%H%M%S").astimezone()
            run.facts["started"] = ended.isoformat(timespec="seconds")
        if (completed := self._number("completed")) is None:
            run.no_rate = "it has no result"
            return
        run.facts["setting"] = self._load(run, self._check_requests(run, completed)) or None
        run.no_rate = "it has no throughput of output tokens"
        if rate is not None:
            self._read_metrics(run)
            run.failure = None  # what follows is generated text or another program's, such as the server's
            run.finish(rate)
            run.facts["fingerprint"] = f"{'json' if self._is_json else 'text'} {rate:.2f} {completed:.0f}"
