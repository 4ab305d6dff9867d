"""`--dry-run --gpu NAME`, which plans for a card without having one."""

import csv
import io
import os
import subprocess

import pytest
from commands import ROOT, in_process, read_json, run_json, write_workload

from trainmark.plan import catalog
from trainmark.plan.estimates.footprints import Footprint

GIB = 2**30
H100 = ["--dry-run", "--gpu", "h100-sxm"]
SUBMIT = ["submit", "--scheduler", "slurm"]
JOB = [*SUBMIT, "--suite", "llm", "--gpus-per-node", 8]


def cases(*arguments, gpu="h100-sxm"):
    return read_json("run", *arguments, "--dry-run", "--gpu", gpu)["cases"]


def test_every_built_in_workload_has_memory_and_no_framework_is_needed(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    names, environment = [*catalog.built_in(), "resnet50"], {"PYTHONPATH": f"{tmp_path}:{ROOT}/src"}
    found = run_json("run", *names, *H100, "--scratch", tmp_path, cwd=tmp_path, env=environment)["cases"]
    assert {case["workload"] for case in found if case["memory_bytes"] > 0} == set(names)
    assert {case["workload"] for case in found if not case["fits"]} - {"moe30b"} == {"llama70b", "llama405b"}
    assert os.listdir(tmp_path) == ["torch.py"]


@pytest.mark.parametrize(
    ("typed", "name", "gib"),
    [
        ("h100-sxm", "h100-sxm", 79.1),
        ("a100-40gb", "a100-sxm-40gb", 39.55),
        ("H100", "h100-sxm", 79.1),
        ("v100-sxm-32gb", "v100-sxm2-32gb", 31.64),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb", 79.1),
    ],
)
def test_a_card_is_found_by_its_key_its_words_or_its_drivers_name(typed, name, gib):
    card = read_json("run", "vae", "--dry-run", "--gpu", typed)["gpu"]
    assert (card["name"], card["memory_bytes"] / GIB) == (name, pytest.approx(gib))


def test_a_site_file_adds_a_card_and_one_without_memory_gives_no_verdict(tmp_path):
    site = tmp_path / "site.toml"
    site.write_text('[cards.ours]\nnames = ["Ours"]\nmemory_gb = 12\ntflops = { bf16 = 100 }\n')
    assert [case["fits"] for case in cases("gpt", "bert", "--site", site, gpu="ours")] == [False, True]
    [case] = cases("gpt", gpu="l40")
    assert (case["fits"], "memory_gb" in case["note"]) == (None, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--gpu", "h100-sxm"], "needs --dry-run"),
        (["run", "--dry-run", "--gpu", "8"], "use --ranks"),
        (["run", "--dry-run", "--gpu", "h100-smx"], "Did you mean 'h100-sxm'"),
        (["run", "--dry-run", "--gpu", ""], "there is no card"),
        (["run", "--dry-run", "--gpu", "a100"], "could be a100-sxm-40gb or a100-sxm-80gb or"),
        (["run", "--dry-run", "--card", "h100"], "Use --gpu."),
        (["run", *H100, "--device", "cpu"], "--device is cpu"),
        (["run", "llama8b", "--tp", 3, "--ranks", 8, *H100], "nearest that work"),
        ([*SUBMIT, *H100], "Give --gpus-per-node"),
        ([*JOB, "--tp", 3], "nearest that work"),
        ([*SUBMIT, "vae", "--tp", 2], "None of these workloads takes --tp"),
        ([*SUBMIT, "llama405b", "--gpus-per-node", 8, "--gpu", "h100-sxm"], "does not fit"),
    ],
)
def test_what_cannot_be_planned_exits_2_and_queues_nothing(tmp_path, arguments, words):
    done = in_process(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (2, "", [])
    assert words in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gpt", "--size", "small"], "--size small"),
        (["lenet", "--framework", "jax"], "--framework jax"),
        (["lenet", "--data", ROOT], "--data"),
        (["gpt", "--ranks", 2, "--strategy", "priority"], "--strategy priority"),
        (["gpt", "--batch", "max"], "only on the device"),
        (["vgg16"], "has not been measured"),
    ],
)
def test_memory_that_cannot_be_known_is_null_with_the_reason(arguments, words):
    [case] = cases(*arguments)
    assert (case["memory_bytes"], case["fits"], words in case["note"]) == (None, None, True)


def test_a_file_does_not_get_the_memory_of_the_workload_whose_name_it_has(tmp_path):
    [case] = cases(write_workload(tmp_path, "gpt"))
    assert (case["memory_bytes"], "workload file" in case["note"]) == (None, True)


def test_a_footprint_is_the_higher_of_the_forward_and_backward_peaks():
    footprint = Footprint(
        gradient_bytes=800,
        state_bytes=2400,
        sample_bytes=10,
        batches=[2, 20, 40],
        fp32=[3220, 4400, 6400],  # 2,400 and 100 a sample, or else 3,200 and 10 a sample
        fsdp_fp32=[900, 2500],
    )

    def peak(batch, micro_batch=None, ranks=1, is_sharded=False, is_half=False):
        return footprint.peak_bytes(
            is_half=is_half, batch=batch, micro_batch=micro_batch, ranks=ranks, is_sharded=is_sharded
        )

    assert [peak(4), peak(100), peak(100, ranks=2)] == [3240, 12_400, 13_200]
    assert peak(100, micro_batch=10) == 2400 + 800 + 10 * 100 + 90 * 10
    assert peak(20, ranks=2, is_sharded=True) == 2500 - 2400 // 8 + 2400 // 2
    assert peak(20, is_half=True) is None


def test_a_large_models_time_follows_from_its_flops_and_the_cards_peak():
    options = ["llama8b", "--ranks", 8, "--tp", 2, "--batch", 2, "--rounds", 1, "--steps"]
    [short], [long] = cases(*options, 10), cases(*options, 110)
    # Six FLOPs for each weight outside the embedding, and twelve for each layer, position and unit of width.
    flops = 6 * (8_030_261_248 - 128_256 * 4096) + 12 * 32 * 8192 * 4096
    step_seconds = 2 * 8192 / 2 * flops / (0.35 * 989e12)
    assert long["estimated_seconds"] - short["estimated_seconds"] == pytest.approx(100 * step_seconds, 1e-3)
    assert long["device_hours"] == pytest.approx(8 * long["estimated_seconds"] / 3600)


def test_run_and_submit_plan_the_same_layouts_in_every_format():
    planned = cases("--suite", "llm", "--ranks", 16)
    [job] = read_json(*JOB, "--nodes", 2, *H100)["jobs"]
    shared = ("workload", "memory_bytes", "fits", "layout", "estimated_seconds", "note")
    assert [[case[key] for key in shared] for case in job["cases"]] == [
        [case[key] for key in shared] for case in planned
    ]
    too_large = job["cases"][2]
    assert (too_large["workload"], too_large["fits"], too_large["device_hours"]) == ("llama405b", False, 0)
    for command, released in (
        (["run", "--suite", "llm", "--ranks", 16], "case,workload,weight,data,"),
        ([*JOB, "--nodes", 2], "partition,nodes,time,trials,estimated_seconds,device_hours,node_hours,"),
    ):
        text = in_process(*command, *H100, "--format", "csv").stdout
        assert text.startswith(released)
        found = [(int(row["memory_bytes"]), int(row["tp"])) for row in csv.DictReader(io.StringIO(text))]
        assert found == [(case["memory_bytes"], case["layout"]["tp"]) for case in planned]
    script = in_process(*JOB, "--nodes", 2, *H100).stdout
    assert "est. GPU-hours" in script
    assert all(line.startswith("#") for line in script[script.index("# 4 cases") :].splitlines())
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_without_a_card_a_job_leaves_the_layout_open_and_asks_for_the_time_of_a_slow_one():
    options = [*JOB, "--nodes", 16, "--dry-run"]
    planned = read_json(*options)
    [job], [on_a100] = planned["jobs"], read_json(*options, "--gpu", planned["fallback_gpu"])["jobs"]
    assert {(case["layout"], case["fits"]) for case in job["cases"]} == {(None, None)}
    assert job["time"] == on_a100["time"]
    assert job["estimated_seconds"] > read_json(*options, "--gpu", "b200")["jobs"][0]["estimated_seconds"]
