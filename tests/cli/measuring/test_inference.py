"""Inference, and a workload's own optimizer, in real runs."""

import shlex

import pytest
from commands import ROOT, TINY, by_workload, in_process, run_json, write_workload

INFERS = """
trains = False
def build(self): self.model = nn.Linear(16, 16)
def step(self, batch, trainer): self.answer(batch, trainer); return len(batch)
def answer(self, batch, trainer):
    assert not (self.model.training or torch.is_grad_enabled())
"""
SCHEDULED = """
def build(self):
    schedule = lambda made: torch.optim.lr_scheduler.LambdaLR(made, lambda step: {})
    self.model = Part(nn.Linear(16, 16), torch.optim.RMSprop, schedule=schedule)
"""
FILES = {
    "slow": INFERS + "    self.steps += 1; time.sleep(0.03 * (self.steps % 20 == 0)); self.model(batch)",
    "wrong_type": INFERS + "    with torch.autocast('cpu', enabled=False): self.model(batch)",
    "overflows": INFERS + "    self.model(batch / 0)",
    "idle": INFERS,
    "updates": INFERS + "    trainer.update(self.model, self.model(batch).sum())",
    "scheduled": SCHEDULED.format(0.5),
    "ended": SCHEDULED.format("step < 2"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference")
    paths = [ROOT / "examples" / "inference.py", *(write_workload(folder, *file) for file in FILES.items())]
    options = [*TINY, "--precision", "bf16", "--steps", 100, "--rounds", 1, "--out", folder / "run"]
    return run_json("run", *paths, *options, code=1)


def test_a_file_that_does_not_train_is_ok_verified_and_marked(files):
    case = by_workload(files)["inference"]
    assert (case["status"], case["verified"], case["inference"]) == ("ok", True, True)
    checks = ("precision", "device", "counted", "outputs", "trained")
    assert [case["evidence"][name]["result"] for name in checks] == [*["passed"] * 4, "not applicable"]
    layer = 12 * 16 * 16 + 13 * 16
    assert case["evidence"]["parameters"] == 1000 * 16 + 2 * layer
    assert case["efficiency"]["flops_per_item"] == 2 * (2 * 32 * 12 * 16 * 16 + 4 * 32 * 32 * 16)


def test_the_percentiles_show_one_slow_step_in_twenty(files):
    latency = by_workload(files)["slow"]["latency"]
    assert latency["steps"] == 100
    values = [latency[f"{name}_seconds"]["value"] for name in ("p50", "p90", "p99", "max")]
    assert values == sorted(values)
    assert values[1] < values[2] >= 0.03
    assert "Latency" in in_process("report", files["run"]).stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wrong_type", "the precision asked for was bf16"),
        ("overflows", "not finite"),
        ("idle", "counted items, but did no matrix arithmetic"),
        ("updates", "has trains = False, but calls trainer.update()"),
        ("ended", "its schedule had taken the learning rate to zero"),
    ],
)
def test_a_broken_file_gets_no_rate(files, name, words):
    case = by_workload(files)[name]
    assert case["rate"] is None
    assert words in case["reason"]


def test_the_evidence_names_an_optimizer_and_its_schedule(files):
    case = by_workload(files)["scheduled"]
    assert (case["status"], case["inference"], case["latency"]) == ("ok", False, None)
    assert case["evidence"]["applied"]["optimizers"] == {"model": "RMSprop with LambdaLR"}
    assert case["evidence"]["trained"]["parts"][0]["learning_rate"] == 0.005


def test_forward_only_has_its_own_ids_and_repeats_itself(tmp_path):
    options = [*TINY, "--forward-only", "--steps", 12, "--rounds", 1]
    report = run_json("run", "lenet", "llama8b", *options, "--out", tmp_path)
    lenet, llama = report["cases"]
    assert (lenet["id"], llama["id"]) == (
        "lenet-tiny-b8-fp32-r1-forward",
        "llama8b-tiny-b2-fp32-r1-seq32-forward",
    )
    assert llama["evidence"]["model"]["result"] == "passed"
    assert (bool(llama["latency"]["p90_seconds"]), llama["latency"]["p99_seconds"]) == (True, None)
    assert llama["id"] in in_process(*shlex.split(llama["command"])[1:], "--dry-run").stdout
