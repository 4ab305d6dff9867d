"""Hugging Face's `Trainer`: its console output, and `trainer_state.json`.

Only its closing summary has a rate of training. The rates of its evaluations look much the same.
"""

import math
import re

from trainmark.importers.parsed_run import ParsedRun
from trainmark.importers.scanner import COUNT, GAP, NUMBER, Match, Reader, Scan, on

TOOL = "hf-trainer"
_ROUNDING = 0.0005  # of the rates in a summary
_GROUPED_COUNT = r"(\d[\d,]{0,15})"
_IN_DICT = re.compile(rf"'(\w{{1,40}})': '?({NUMBER})'?[,}}]")
_IN_JSON = rf'":\s{{0,9}}({NUMBER}|-?Infinity)(?=[\s,}}])'


def _count(text: str) -> int:
    return int(text.replace(",", ""))


class HfTrainer(Reader):
    signs = (
        "'learning_rate'",
        "train_samples_per_second",
        '"log_history"',
        '"global_step"',
        "Running training",
    )

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan)
        self._global_step: int | None = None  # which comes ahead of a state's history
        self._reset()

    def _reset(self) -> None:
        self._summary: dict[str, float] = {}
        self._is_state = self._has_evaluated = False
        self._steps: int | None = None  # at its end
        self._resumed_at = 0
        self._loss: float | None = None  # of an entry of the history whose step is still to come
        self._gradient_norm = 0.0

    def _begin(self, match: Match, is_state: bool = False) -> ParsedRun:
        run = self.begin(TOOL, match, unit="samples", counts_steps=is_state)
        self._reset()
        self._is_state = is_state
        return run

    def _note_loss(self, run: ParsedRun, step: int, loss: float, gradient_norm: float) -> None:
        run.note_loss(step, loss)
        if loss == 0 and math.isnan(gradient_norm):
            run.invalid = (
                run.invalid or "its loss is 0 and its gradients are NaN, as the Trainer shows a NaN loss"
            )

    @on("***** Running training *****")
    def _header(self, match: Match) -> None:
        if not self.run or self.run.has_begun:
            self._begin(match)

    @on("Instantaneous batch size per device = ", _GROUPED_COUNT)
    @on("Total train batch size (w. parallel, distributed & accumulation) = ", _GROUPED_COUNT)
    def _batch(self, match: Match) -> None:
        if self.run and not self.run.has_begun:
            self.run.facts["global_batch" if match[0].startswith("Total") else "batch"] = (
                _count(match[1]) or None
            )

    @on("Total optimization steps = ", _GROUPED_COUNT)
    def _total_steps(self, match: Match) -> None:
        self._steps = _count(match[1])

    @on("Continuing training from global step ", _GROUPED_COUNT)
    @on("Resuming training from checkpoint with epoch ", rf"{COUNT} and global step {_GROUPED_COUNT}")
    def _resumed(self, match: Match) -> None:
        self._resumed_at = _count(match[1])

    @on("{'", r"(?=([^\n]{0,2000}))")
    def _printed(self, match: Match) -> None:
        values = {name: float(value) for name, value in _IN_DICT.findall(f"'{match[1].partition('}')[0]}}}")}
        run = self.run
        if {"train_samples_per_second", "train_runtime"} <= values.keys():
            rate = values["train_samples_per_second"]
            if (
                run
                and run.is_finished
                and math.isclose(rate, run.stated or 0, rel_tol=0.01)
                and self._is_repeat(values)
            ):
                return
            run = run if run and not run.is_finished and not self._is_state else self._begin(match)
            self._summary = values
            run.finish(rate)
        elif {"loss", "learning_rate", "epoch"} <= values.keys():
            run = run if run and not run.is_finished and not self._is_state else self._begin(match)
            self._note_loss(run, run.curve.count + 1, values["loss"], values.get("grad_norm", 0.0))
        elif any(name.startswith("eval_") for name in values) and run and not run.is_finished:
            self._has_evaluated = True

    def _is_repeat(self, values: dict[str, float]) -> bool:
        """Return whether a summary is the last one again: from another host, or printed by the script."""
        losses = values.get("train_loss", 0.0), self._summary.get("train_loss", 0.0)
        return math.isclose(*losses, rel_tol=0.001) or not all(map(math.isfinite, losses))

    @on(" train_samples_per_second", rf"{GAP}={GAP}({NUMBER})(?=\s)")
    def _table(self, match: Match) -> None:
        """Read the table of `log_metrics`, which usually repeats the summary."""
        run = self.run or self._begin(match)
        if not run.is_finished:
            run.finish(float(match[1]))

    @on('"global_step', _IN_JSON)
    def _last_step(self, match: Match) -> None:
        self._global_step = int(match[1]) if match[1].isdecimal() else None

    @on('"log_history":')
    def _history(self, match: Match) -> None:
        self._begin(match, is_state=True)
        self._steps, self._global_step = self._global_step, None

    @on('"', rf"(loss|grad_norm|step|train_\w{{1,30}}|eval_\w{{0,60}}runtime){_IN_JSON}")
    def _entry(self, match: Match) -> None:
        if not (self._is_state and (run := self.run)):
            return
        name, value = match[1], float(match[2])
        if name == "loss":
            self._loss = value
        elif name == "grad_norm":
            self._gradient_norm = value
        elif name == "step":
            if self._loss is not None and 0 <= value < 1e15:
                self._note_loss(run, int(value), self._loss, self._gradient_norm)
            self._loss, self._gradient_norm = None, 0.0
        elif name == "train_batch_size":
            run.facts["batch"] = int(value) if 1 <= value < 1e15 else None
        elif name.startswith("eval_"):
            self._has_evaluated = self._has_evaluated or not run.is_finished
        else:
            self._summary[name] = value
            if name == "train_samples_per_second":
                run.finish(value)

    def _check_steps(self, run: ParsedRun) -> None:
        """Many releases divide the whole schedule's samples by the time, even if they ran only part of it."""
        rate, seconds = (self._summary.get(name, 0.0) for name in ("train_steps_per_second", "train_runtime"))
        if (
            self._steps
            and (rate - _ROUNDING) * seconds > 1.01 * (steps := self._steps - self._resumed_at) + 1
        ):
            run.invalid = run.invalid or (
                f"its rate counts about {rate * seconds:,.0f} steps, but it ran {steps:,}, "
                f"as it {'was resumed' if self._resumed_at else 'stopped early'}"
            )

    def close(self) -> None:
        if self.run and not (self.run.has_begun or self._is_state):
            self.run = None  # other scripts print the Trainer's header too
        super().close()

    def complete(self, run: ParsedRun) -> None:
        run.no_rate = (
            "it has no train_samples_per_second, which the Trainer gives only when training ends"
            + (". Its rates of evaluation are not rates of training" if self._has_evaluated else "")
        )
        if run.stated is None:
            return
        self._check_steps(run)
        if not math.isfinite(self._summary.get("train_loss", 0.0)):
            run.invalid = run.invalid or "the loss was not finite (NaN or inf)"
        if self._has_evaluated:
            run.remark("The Trainer's rate includes the time that it spent on evaluations and checkpoints.")
        if 0 < run.stated < 100 * _ROUNDING:
            run.remark(f"The Trainer rounds its rate, which may be off by {_ROUNDING / run.stated:.0%}.")
        if 0 < (tokens := self._summary.get("train_tokens_per_second", 0.0)) < math.inf:
            run.metrics["token_rate"] = tokens
        if seconds := self._summary.get("train_runtime"):
            run.facts["fingerprint"] = (
                f"{'json' if self._is_state else 'text'} {seconds:.4g} {run.stated:.4g}"
            )
