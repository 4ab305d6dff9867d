"""The modern suite, probes, tuning, telemetry, --batch max, --profile and --soak, as a user runs them."""

import gzip
import json
import os

import pytest
from commands import TINY, by_workload, in_process, run_json, write_workload


@pytest.mark.system
def test_the_modern_suite_has_a_score_shares_and_traces(tmp_path, every_core):
    report = run_json("run", "--suite", "modern", *TINY, "--quick", "--profile", "--out", tmp_path / "run")
    assert report["score"]["modified"] is False
    assert list(by_workload(report)) == ["gpt", "lora", "bert", "vit", "diffusion", "gnn", "resnet50"]
    for case in report["cases"]:
        efficiency = case["efficiency"]
        assert efficiency["flops_per_second"]["value"] == pytest.approx(
            efficiency["flops_per_item"] * case["rate"]["value"]
        )
        share = efficiency["flops_per_second"]["value"] / efficiency["matmul_flops_per_second"]["value"]
        assert efficiency["share_of_matmul"] == (  # a busy machine can leave the calibration unsteady
            None if efficiency["share_reason"] else {"value": pytest.approx(share), "low": None, "high": None}
        )
        assert efficiency["peak_memory_bytes"] > 4 * case["evidence"]["parameters"]
        events = json.loads(gzip.decompress((tmp_path / "run" / case["profile"]["trace"]).read_bytes()))[
            "traceEvents"
        ]
        assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == 3
        assert 0.3 < sum(case["profile"]["costliest_operators"].values()) <= 1


@pytest.mark.system
def test_probes(tmp_path, every_core):
    names = ["matmul", "membw", "transfer", "allreduce"]
    report = run_json(
        "run", *names, *TINY, "--precision", "fp32,bf16", "--quick", "--out", tmp_path / "run", code=1
    )
    found = [
        (case["workload"], case["axes"]["batch"], case["axes"]["precision"], case["status"])
        for case in report["cases"]
    ]
    assert found == [
        *(("matmul", 128, precision, "ok") for precision in ("fp32", "bf16")),
        ("membw", 1, "fp32", "ok"),
        ("transfer", 1, "fp32", "unsupported"),
        *(("allreduce", kilobytes, "fp32", "ok") for kilobytes in (256, 64, 4)),
    ]
    # On two ranks a ring sends each message once.
    for index, per_step in ((0, 2 * 128**3), (2, 3 * 2**20), (4, 256 * 1024)):
        window = report["cases"][index]["evidence"]["window"]
        assert report["cases"][index]["rate"]["value"] == pytest.approx(
            per_step * window["steps"] / window["seconds"] / 1e9, rel=0.1
        )
    assert report["cases"][1]["evidence"]["precision"]["flops"] == {"bf16": 2 * 128**3}
    assert report["cases"][2]["evidence"]["trained"]["result"] == "not applicable"


@pytest.mark.system
def test_each_tuning_records_what_it_applied_and_reaches_the_same_loss(tmp_path):
    options = ["--tuning", "plain,tuned,compiled", "--steps", 5, "--rounds", 1, "--out", tmp_path / "run"]
    plain, tuned, compiled = run_json("run", write_workload(tmp_path, "linear"), *TINY, *options)["cases"]
    for name in ("allocator_keeps_memory", "fused_optimizer"):
        assert [case["evidence"]["applied"][name] for case in (plain, tuned, compiled)] == [False, True, True]
    assert (tuned["compile_seconds"], compiled["evidence"]["compiled"]["graphs"]) == (None, 1)
    assert compiled["compile_seconds"]["value"] > compiled["evidence"]["window"]["seconds"]
    losses = [case["losses"][0]["loss"]["value"] for case in (plain, tuned, compiled)]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)


@pytest.mark.system
def test_a_compiler_that_is_switched_off_gives_no_number(tmp_path):
    options = ["--tuning", "compiled", "--quick", "--out", tmp_path / "run"]
    [case] = run_json("run", "toy_reg", *TINY, *options, env={"TORCHDYNAMO_DISABLE": "1"}, code=1)["cases"]
    assert case["status"] == "invalid"
    assert "compiled nothing" in case["reason"]


@pytest.mark.system
def test_the_largest_batch_is_found_by_trying(tmp_path):
    changes = """
    def loss(self, batch):
        torch.empty(2**60 if self.batch > 45 else 1, dtype=torch.uint8)
        return super().loss(batch)
    """
    options = ["--batch", "4,MAX", "--quick", "--out", tmp_path / "run"]
    report = run_json("run", write_workload(tmp_path, "hungry", changes), *TINY, *options)
    case = report["cases"][1]
    assert (case["id"], case["axes"]["batch"], case["status"]) == ("hungry-tiny-bmax-fp32-r1", 45, "ok")
    assert list(case["tried_batches"]) == ["8", "16", "32", "64", "48", "40", "44", "46", "45"]
    assert [(comparison["baseline"], comparison["other"]) for comparison in report["comparisons"]] == [
        (4, "max")
    ]
    assert "45 fits; 46 gave oom" in in_process("report", tmp_path / "run").stdout


@pytest.mark.system
def test_on_a_cpu_the_search_stops_short_of_the_machines_memory(tmp_path):
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    changes = f"""
    def loss(self, batch):  # untouched, so the kernel would grant any amount
        torch.empty(self.batch * {memory // 10}, dtype=torch.uint8)
        return super().loss(batch)
    """
    options = ["--batch", "max", "--quick", "--out", tmp_path / "run"]
    [case] = run_json("run", write_workload(tmp_path, "greedy", changes), *TINY, *options)["cases"]
    assert 1 <= case["axes"]["batch"] <= 7


@pytest.mark.system
def test_a_soak_sees_a_rate_fall_and_telemetry_leaves_out_what_is_not_there(tmp_path):
    changes = """
    def loss(self, batch):
        self.began = getattr(self, "began", time.monotonic())
        time.sleep(0.03 if time.monotonic() - self.began > 1.5 else 0.005)
        return super().loss(batch)
    """
    report = run_json(
        "run", write_workload(tmp_path, "hot", changes), *TINY, "--soak", "3s", "--out", tmp_path / "run"
    )
    [case] = report["cases"]
    assert report["rounds"] == 1
    assert case["soak"]["verdict"] == "falls"
    assert case["soak"]["seconds"] >= 3
    assert "soak" in [finding["kind"] for finding in report["findings"]]
    assert case["evidence"]["trained"]["parts"][0]["timed_updates"] == case["evidence"]["window"]["steps"]
    seen = case["telemetry"]
    assert (seen["devices"], seen["device_joules_per_item"]) == ([], None)
    assert 0 < seen["trial_cores"] < 1  # it mostly sleeps
    assert "device J/item" not in in_process("report", tmp_path / "run", "--full").stdout


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--soak", "30"], "not a clear length of time"),
        (["--soak", "1m", "--steps", "3"], "both set the length of a window"),
        (["--batch", "most"], "--batch"),
        (["--batch", "max", "--each-host"], "not --batch max"),
        (["--tuning", "fast"], "Choose from: tuned, plain, compiled"),
    ],
)
def test_bad_options(options, said, tmp_path):
    done = in_process("run", "lenet", *options, cwd=tmp_path)
    assert done.returncode == 2, done.stderr
    assert said in done.stderr
    assert os.listdir(tmp_path) == []
