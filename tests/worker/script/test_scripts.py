"""Real scripts under the hooks. What each script prints of its own steps is the independent answer."""

import re
from types import SimpleNamespace

import pytest
from script_trials import Trials

from trainmark.analysis.diagnosis import scripts
from trainmark.analysis.results import trial_rate
from trainmark.plan.options.plan import Plan

pytestmark = pytest.mark.system
# Two layers of 32 by 32 on 4 rows. The first needs no gradient for its input, which leaves 5 products.
PASS_FLOPS = 5 * 2 * 4 * 32 * 32
WATCHED_STEPS = 3
HF = (
    "hf_trainer.py --output_dir out --use_cpu --max_steps 100000 --per_device_train_batch_size 2 "
    "--gradient_accumulation_steps 2 --disable_tqdm true --save_strategy no"
)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with Trials(tmp_path_factory.mktemp("scripts"), "transformers.trainer", "lightning") as server:
        yield server


def printed(outcome, word, rank=0):
    """What the script printed after the number of each of its steps."""
    return {int(step): rest for step, rest in re.findall(rf"{word} {rank} (\d+) ?([\d.]*)", outcome.log)}


def notes(outcome, **options):
    trials = [SimpleNamespace(measurements=outcome.measurements)]
    return " ".join(message for _, message in scripts.findings(outcome.case, trials, Plan(**options)))


def counted_steps(measurement):
    return measurement.window.warmup_steps + measurement.window.steps + WATCHED_STEPS


def flops_of_a_step(outcome):
    counts = outcome.first.arithmetic[-1]
    return sum(counts.by_precision.values()) / counts.items


@pytest.mark.parametrize(
    "habits", ["", "accumulates", "half scaler accumulates", "half scaler fused", "subclass", "catches"]
)
def test_the_window_is_the_scripts_own_steps_and_none_that_was_watched(trials, habits):
    outcome = trials.run(f"loop.py {habits}", precision="fp16" if "half" in habits else "fp32")
    assert outcome.reason is None, outcome.log
    window, before, after = outcome.first.window, printed(outcome, "before"), printed(outcome, "after")
    first, last = window.warmup_steps, window.warmup_steps + 12
    assert (
        float(before[last]) - float(after[first]) < window.seconds < float(after[last]) - float(before[first])
    )
    assert max(before) == last + WATCHED_STEPS
    assert trial_rate(outcome.case, outcome.measurements) == 12 / window.seconds
    passes = 3 if "accumulates" in habits else 1
    assert (flops_of_a_step(outcome), outcome.first.details["backward_passes"]) == (
        passes * PASS_FLOPS,
        passes,
    )
    assert "caught" not in outcome.log


def test_a_window_of_a_time_records_each_of_its_steps(trials):
    outcome = trials.run("loop.py", steps=None, seconds=0.1)
    assert outcome.reason is None, outcome.log
    assert outcome.first.window.step_times.timeline[-1][0] == outcome.first.window.steps
    assert max(printed(outcome, "before")) == counted_steps(outcome.first)


def test_copies_are_separate_scripts_whose_rate_is_their_mean(trials):
    outcome = trials.run("loop.py", copies=2)
    assert outcome.reason is None, outcome.log
    rates = [12 / copy.window.seconds for copy in outcome.measurements]
    assert trial_rate(outcome.case, outcome.measurements) == pytest.approx(sum(rates) / 2)


def test_a_wrapper_that_accumulates_counts_the_steps_of_the_optimizer_inside(trials):
    outcome = trials.run("loop.py wrapper")
    assert outcome.reason is None, outcome.log
    before, after = printed(outcome, "before"), printed(outcome, "after")
    last = max(before) - 3 * WATCHED_STEPS
    assert float(before[last]) - float(after[last - 36]) < outcome.first.window.seconds
    assert flops_of_a_step(outcome) == 3 * PASS_FLOPS


@pytest.mark.parametrize("fused", ["", "fused"])
def test_steps_that_the_loss_scaler_skips_are_counted_and_too_many_are_invalid(trials, fused):
    once = trials.run(f"loop.py half scaler overflows-once {fused}")
    assert once.reason is None, once.log
    assert (once.first.parts[0].timed_updates, once.first.parts[0].skipped_updates) == (12, 1)
    assert max(printed(once, "before")) == counted_steps(once.first)
    often = trials.run(f"loop.py half scaler overflows {fused}")
    assert often.reason == "the loss scaler skipped 4 of 12 timed updates of the optimizer AdamW"


def test_a_step_of_two_optimizers_is_one_of_the_first_with_its_share_of_the_second(trials):
    outcome = trials.run("loop.py gan")
    assert outcome.reason is None, outcome.log
    assert [part.timed_updates for part in outcome.first.parts] == [12, 3]
    assert flops_of_a_step(outcome) == 1.25 * PASS_FLOPS
    assert "For each, there are 0.25 by optimizer 2 (SGD)." in notes(outcome)


def test_evaluations_are_noted_and_add_nothing_to_the_flops_of_a_step(trials):
    outcome = trials.run("loop.py evaluates")
    assert outcome.reason is None, outcome.log
    assert (outcome.first.details["evaluations"], outcome.first.details["saves"]) == (4, 4)
    assert "called eval() on a module in the timed window" in notes(outcome)
    assert flops_of_a_step(outcome) == PASS_FLOPS


def test_a_compiled_script_is_timed_compiled_and_watched_eagerly(trials):
    outcome = trials.run("loop.py compiles compiles-optimizer new-shape half", precision="fp16")
    assert outcome.reason is None, outcome.log
    before, after = outcome.first.compiled_graphs
    assert before == after >= 3  # two shapes and the optimizer
    assert outcome.first.window.warmup_steps > 9  # the window in which it compiled again was dropped
    assert flops_of_a_step(outcome) == PASS_FLOPS * 5 / 4
    assert max(printed(outcome, "before")) == counted_steps(outcome.first)


def test_without_a_precision_the_one_that_ran_is_reported(trials):
    outcome = trials.run("loop.py half")
    assert outcome.reason is None, outcome.log
    assert outcome.checks["precision"].facts == {"shares": {"fp16": 1.0}}
    assert "ran 100% in fp16" in notes(outcome)
    assert "eval()" not in notes(outcome)
    assert "so --batch did not reach it" in notes(outcome, batch=[8])


@pytest.mark.parametrize(
    ("habits", "options", "reason"),
    [
        ("scaler", {"precision": "fp16"}, "asked for was fp16, but only 0% .* 100% ran in fp32"),
        ("half", {"precision": "fp8"}, "asked for was fp8, but only 0%"),
        ("no-rate", {}, "weights of the optimizer AdamW did not change"),
        ("no-gradient", {}, "every gradient of the optimizer AdamW was zero"),
        ("overflows", {}, "ended not finite"),
        ("steps-twice", {}, r"does it call step\(\) twice"),
        ("ends-early", {}, "ended after 9 optimizer steps, and the trial needs about 19"),
        ("never-steps", {}, "ended without taking an optimizer step"),
        ("complains", {}, "the script exited: no data set"),
        ("changes-optimizer", {}, "first optimizer stopped after 1 optimizer step,"),
        ("spawns", {}, "starts its own training processes"),
        ("forks", {}, "starts its own training processes"),
        ("", {"ranks": 2}, "made no process group of its 2 ranks"),
        ("ddp bypasses logs-loss", {"ranks": 2}, "sent only 4 bytes in a step"),
        ("ddp drifts", {"ranks": 2}, "ended with different weights"),
        ("ddp one-rank-ends", {"ranks": 2}, "ended after 9 optimizer steps"),
    ],
)
def test_a_script_that_would_give_a_wrong_number_gets_none(trials, habits, options, reason):
    outcome = trials.run(f"loop.py {habits}", **options)
    assert re.search(reason, outcome.reason or ""), (outcome.reason, outcome.log)


@pytest.mark.parametrize(("strategy", "equal"), [("ddp", True), ("fsdp", None)])
def test_two_ranks_share_their_steps_and_add_their_items(trials, strategy, equal):
    counting = {"items_per_step": "4 rows"} if equal else {}
    outcome = trials.run(f"loop.py {strategy}", ranks=2, **counting)
    assert outcome.reason is None, outcome.log
    assert outcome.checks["distributed"].facts["parameters_equal"] is equal
    seconds = max(rank.window.seconds for rank in outcome.measurements)
    assert trial_rate(outcome.case, outcome.measurements) == pytest.approx(
        (2 * 4 if equal else 1) * 12 / seconds
    )
    assert [max(printed(outcome, "before", rank)) for rank in (0, 1)] == [counted_steps(outcome.first)] * 2


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (f"{HF} --bf16", {"precision": "bf16"}),
        (HF, {"precision": "fp32", "ranks": 2}),
        ("lightning_trainer.py cpu-scaler 1", {"precision": "fp16"}),
        ("lightning_trainer.py 32-true 2", {"precision": "fp32", "ranks": 2}),
    ],
    ids=["Trainer", "Trainer on two ranks", "Lightning with a scaler", "Lightning on two ranks"],
)
def test_a_frameworks_steps_are_counted_once_with_their_accumulation(trials, script, options):
    outcome = trials.run(script, steps=6, **options)
    assert outcome.reason is None, outcome.log
    assert max(printed(outcome, "step")) == counted_steps(outcome.first)
    assert outcome.first.details["backward_passes"] == 2
    assert outcome.first.parts[0].gradients.trained
    if "ranks" in options:
        assert outcome.checks["distributed"].facts["parameters_equal"]


@pytest.mark.parametrize(
    ("script", "actual"), [(f"{HF} --fp16", "fp32"), ("lightning_trainer.py 16-mixed 1", "bf16")]
)
def test_a_frameworks_fp16_flag_that_does_nothing_on_a_cpu_is_caught(trials, script, actual):
    outcome = trials.run(script, steps=2, precision="fp16")
    assert re.search(f"asked for was fp16, but only 0% .* 100% ran in {actual}", outcome.reason), outcome.log
