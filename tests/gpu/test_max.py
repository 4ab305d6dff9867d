"""`--tuning max` through the command line, with values."""

import pytest
from commands import by_workload, run_json, write_workload

pytestmark = [pytest.mark.simulated, pytest.mark.long]
AT_MAX = ["--tuning", "max", "--size", "tiny", "--quick"]
EVERYTHING = ["compiled step", "compiled optimizer", "CUDA graph"]


def techniques(report):
    return {name: case["evidence"]["applied"].get("techniques") for name, case in by_workload(report).items()}


def test_the_modern_suite_runs_with_everything_on_two_devices(gpu, tmp_path):
    report = run_json("run", "--suite", "modern", *AT_MAX, "--out", tmp_path, env=gpu(count=2))
    assert techniques(report) == dict.fromkeys(by_workload(report), EVERYTHING)
    assert {case["evidence"]["losses"]["result"] for case in report["cases"]} == {"passed"}
    assert report["score"]["tuning"] == "max"


@pytest.mark.thorough
def test_the_classic_suite_runs_with_what_applies(gpu, tmp_path):
    report = run_json("run", *AT_MAX, "--out", tmp_path, env=gpu())
    assert techniques(report) == {
        **dict.fromkeys(by_workload(report), EVERYTHING),
        **{name: ["compiled step", "CUDA graph"] for name in ("wlmfp16", "convnet_fp16")},
        **{name: [] for name in ("cart", "minigrid", "atari")},
        "loader": None,
    }
    assert report["score"]["tuning"] == "max"


def test_a_step_that_a_replay_would_not_repeat_is_not_captured(gpu, tmp_path):
    plain = "def step(self, x, trainer): trainer.update(self.model, self.loss(x)); return len(x)\n"
    workloads = {
        "counts": ("pass", "the step changes self.steps"),
        "reads": (
            plain + "def loss(self, x): x.sum().item(); return super().loss(x)",
            "waits for the device",
        ),
        "draws": (
            plain + "def loss(self, x): return super().loss(x) + 1e-9 * __import__('random').random()",
            "the host's random numbers",
        ),
        "ragged": (
            plain + "def batches(self): return [torch.ones(n, 16) for n in (8,) * 7 + (3,)]",
            "differ in shape",
        ),
        # Nothing that it changes can be seen, so only its losses give it away.
        "hides": (
            plain + "calls = [0]\n"
            "@torch.compiler.disable\n"
            "def factor(self): self.calls[0] += 1; return 1 + self.calls[0] % 2\n"
            "def batches(self): self.calls[0] = 1; return super().batches()\n"
            "def loss(self, x): return super().loss(x) * self.factor()",
            "its losses differ",
        ),
    }
    files = [write_workload(tmp_path, name, changes) for name, (changes, _) in workloads.items()]
    report = run_json("run", *files, *AT_MAX, "--no-interleave", "--out", tmp_path / "run", env=gpu())
    for name, case in by_workload(report).items():
        assert (name, case["status"], techniques(report)[name]) == (name, "ok", EVERYTHING[:2])
        said = [
            finding["message"]
            for finding in report["findings"]
            if finding["kind"] == "max" and case["id"] in finding["cases"]
        ]
        assert workloads[name][1] in said[0]


def test_a_refused_capture_leaves_loss_scaling_whole(gpu, tmp_path):
    """With a sparse embedding the optimizer is not fused, so the scaler waits for the device in mid-step."""
    sparse = """
    def build(self):
        self.model = Part(nn.Sequential(nn.Embedding(4, 16, sparse=True), nn.Linear(16, 16)), SGD(lr=0.01))

    def batches(self):
        return [torch.randint(4, (self.batch,))]
    """
    path = write_workload(tmp_path, "sparse", sparse)
    options = ["--precision", "fp16", "--tuning", "tuned,max", "--size", "tiny", "--steps", 10, "--rounds", 1]
    cases = run_json("run", path, *options, "--out", tmp_path / "run", env=gpu())["cases"]
    tuned, at_max = (case["evidence"]["trained"]["parts"][0]["loss_at_steps"] for case in cases)
    assert at_max == pytest.approx(tuned, rel=0.01)
    assert cases[1]["evidence"]["losses"]["techniques"][-1]["reason"] == "the step waits for the device"
