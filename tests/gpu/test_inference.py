"""Inference, and a schedule at `max`, with values."""

import pytest
from commands import by_workload, run_json, write_workload

pytestmark = [pytest.mark.simulated, pytest.mark.long]
SHORT = ["--size", "tiny", "--steps", 10, "--rounds", 1]


def test_forward_only_is_verified_on_the_device(gpu, tmp_path):
    options = ["--forward-only", "--precision", "fp16", *SHORT, "--out", tmp_path]
    report = run_json(
        "run", "lenet", "llama8b", *options, env={**gpu(), "SIMULATED_GPU_NAME": "NVIDIA H100 80GB HBM3"}
    )
    for case in by_workload(report).values():
        assert (case["status"], case["inference"], case["latency"]["steps"]) == ("ok", True, 10)
        assert case["evidence"]["precision"]["flops"].keys() == {"fp16"}
        assert case["evidence"]["device"]["share"] == 1
        flops_per_second = case["rate"]["value"] * case["efficiency"]["flops_per_item"]
        assert case["efficiency"]["mfu"]["value"] == pytest.approx(flops_per_second / 989.4e12, rel=0.001)
    assert report["device"] == "cuda"


@pytest.mark.thorough
def test_inference_compiles_whole_modules_and_blocks(gpu, tmp_path):
    options = ["--forward-only", "--tuning", "compiled", *SHORT, "--out", tmp_path]
    report = run_json("run", "lenet", "llama8b", *options, env=gpu())
    assert [case["evidence"]["compiled"]["result"] for case in report["cases"]] == ["passed"] * 2


def test_max_captures_no_graph_that_would_freeze_a_schedule(gpu, tmp_path):
    scheduled = """
    def build(self):
        schedule = lambda made: torch.optim.lr_scheduler.StepLR(made, 6, 0.1)
        self.model = Part(nn.Linear(16, 16), SGD(lr=0.3), schedule=schedule)

    def step(self, batch, trainer):
        trainer.update(self.model, self.loss(batch))
        return len(batch)
    """
    path = write_workload(tmp_path, "scheduled", scheduled)
    cases = run_json("run", path, "--tuning", "tuned,max", *SHORT, "--out", tmp_path / "run", env=gpu())[
        "cases"
    ]
    tuned, at_max = (case["evidence"]["trained"]["parts"][0]["loss_at_steps"] for case in cases)
    assert at_max == pytest.approx(tuned, rel=1e-3)
    assert cases[1]["evidence"]["applied"]["techniques"] == ["compiled step"]
    assert "which a schedule changes" in cases[1]["evidence"]["losses"]["techniques"][-1]["reason"]
