"""Whole runs in JAX and TensorFlow."""

import gzip
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from commands import TINY, run_json, trainmark
from networks import write_network

pytestmark = pytest.mark.frameworks
ALL = ["--framework", "torch,jax,tensorflow"]


def by_framework(report):
    return {case["axes"]["framework"]: case for case in report["cases"]}


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "gap"), [(0.75, 0.05), pytest.param(0.88, 0.01, marks=pytest.mark.thorough)]
)
def test_lenet_reaches_its_target_on_fashion_mnist_in_all_three(fashion_mnist, tmp_path, target, gap):
    goal = ["--target-accuracy", target, "--rounds", 1, "--keep-weights", "--device", "cpu"]
    report = run_json("run", "lenet", "--data", fashion_mnist, *ALL, *goal, "--out", tmp_path / "run")
    found = [case["accuracy"] for case in report["cases"]]
    finals = [entry["final"]["value"] for entry in found]
    assert len(finals) == 3
    assert min(finals) >= target
    # At the same steps, since each stops just past the target. One checkpoint alone is noisy.
    shared = list(zip(*(entry["seeds"][0]["curve"] for entry in found), strict=False))[-4:]
    means = [
        sum(point["accuracy"] for point in found_there) / len(found_there)
        for found_there in zip(*shared, strict=True)
    ]
    assert max(means) - min(means) <= gap
    assert all(
        entry["seconds_to_target"]["value"] > 0 and entry["seeds"][0]["held_out_images"] == 6000
        for entry in found
    )
    assert [(comparison["axis"], comparison["parity"]) for comparison in report["comparisons"]] == [
        ("framework", "passed")
    ] * 2
    firsts = [case["evidence"]["trained"]["parts"][0]["first_loss"] for case in report["cases"]]
    assert firsts == pytest.approx([firsts[0]] * 3, rel=1e-5)
    for case in report["cases"]:
        seen = [run_json("inspect", tmp_path / "run", "--case", case["id"], "--index", n) for n in range(4)]
        assert sum(entry["predictions"][0]["label"] == entry["label"] for entry in seen) >= int(
            4 * (target - gap)
        )


def test_two_ranks_train_the_same_model_in_each_framework(tmp_path):
    network = write_network(
        tmp_path, "def build(self):\n    super().build()\n    self.model.module.drop.p = 0"
    )
    options = ["--framework", "torch,jax,tensorflow,tensorflow:xla", "--ranks", 2, "--steps", 6]
    options += ["--rounds", 1]
    cases = by_framework(run_json("run", network, *TINY, *options, "--profile", "--out", tmp_path / "run"))
    wanted = cases["torch"]
    assert wanted["losses"][0]["updates"] == 6
    for case in cases.values():
        assert case["evidence"]["distributed"]["parameters_equal"] is True
        assert case["losses"][0]["loss"]["value"] == pytest.approx(
            wanted["losses"][0]["loss"]["value"], rel=1e-3
        )
        assert case["communication"]["bytes_per_step"] == 4 * wanted["evidence"]["parameters"]
        assert case["kernels"] == "CPU"
        assert case["efficiency"]["flops_per_item"] == wanted["efficiency"]["flops_per_item"]
        assert case["efficiency"]["matmul_flops_per_second"]["value"] > 0
        trace = json.loads(gzip.decompress((tmp_path / "run" / case["profile"]["trace"]).read_bytes()))
        assert any("conv" in event.get("name", "").lower() for event in trace["traceEvents"])


def test_the_frameworks_take_turns_and_time_every_step(tmp_path):
    options = ["--ranks", 2, "--seconds", 1.5, "--rounds", 1, "--out", tmp_path / "run"]
    report = run_json("run", write_network(tmp_path), *TINY, *ALL, *options)
    assert [(pair["interleaved_pairs"], pair["whole_window_reasons"]) for pair in report["comparisons"]] == [
        (1, [])
    ] * 2
    for case in report["cases"]:
        assert case["steps"]["timeline"][-1][0] == case["evidence"]["window"]["steps"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A stack with everything that this one has, but for PyTorch and trainmark."""
    folder = tmp_path_factory.mktemp("stack")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    [packages] = (folder / "env").glob("lib/python*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in path.name.lower() for word in ("torch", "triton", "trainmark", "__pycache__")):
            (packages / path.name).symlink_to(path)
    assert subprocess.run([folder / "env/bin/python", "-c", "import torch"], capture_output=True).returncode
    (folder / "site.toml").write_text(
        '[stacks.bare]\npython = "env/bin/python"\n[frameworks]\njax = "bare"\n'
    )
    return folder / "site.toml"


def test_a_stack_needs_no_pytorch(site, tmp_path, every_core):
    options = ["--framework", "tensorflow", "--stack", "bare", "--site", site, "--precision", "fp16"]
    options += ["--quick"]
    report = run_json("run", write_network(tmp_path), "convnet", *TINY, *options, "--out", tmp_path / "run")
    assert report["stacks"][0]["versions"]["torch"] is None
    assert [(case["status"], case["evidence"]["precision"]["share"]) for case in report["cases"]] == [
        ("ok", 1)
    ] * 2
    assert report["cases"][0]["axes"]["batch"] == 4
    assert report["cases"][1]["input"]["resizer"] == "pillow"
    assert not (tmp_path / "run" / "scratch").exists()


def test_a_site_says_where_a_framework_is_and_what_it_cannot_do_is_unsupported(site, tmp_path):
    options = ["--framework", "torch,jax", "--site", site, "--ranks", 2, "--strategy", "ddp,none", "--quick"]
    report = run_json(
        "run", "lenet", *TINY, *options, "--precision", "bf16", "--out", tmp_path / "run", code=1
    )
    assert [case["status"] for case in report["cases"]] == ["ok", "ok", "ok", "unsupported"]
    assert "needs --framework torch" in report["cases"][3]["reason"]
    assert [stack["stack"] for stack in report["stacks"]] == ["default", "bare"]
    assert {
        comparison["parity"] for comparison in report["comparisons"] if comparison["axis"] == "framework"
    } == {"passed"}


def test_a_comparison_of_networks_that_differ_says_so(tmp_path, every_core):
    changes = "def loss(self, *batch):\n    return super().loss(*batch) * (2 if batch[0].is_meta else 1)"
    options = [*TINY, "--framework", "torch,jax", "--quick", "--out", tmp_path / "run"]
    done = trainmark("run", write_network(tmp_path, changes), *options)
    assert done.returncode == 1
    assert "not shown to compute the same (parity failed)" in " ".join(done.stdout.split())
    assert "the output of the layer multiply departs first" in " ".join(done.stdout.split())


def test_an_operator_with_no_translation_is_named_before_anything_runs(tmp_path):
    done = trainmark("run", "lenet", "reso", *TINY, "--framework", "torch,jax", "--out", tmp_path / "run")
    assert done.returncode == 2
    assert not (tmp_path / "run").exists()
    assert "reso cannot run in jax" in done.stderr
    assert "pixel_shuffle" in done.stderr


def test_doctor_and_list_show_the_frameworks():
    found = run_json("doctor")["platform"]["software"]["frameworks"]
    assert {name: entry["error"] for name, entry in found.items()} == dict.fromkeys(
        ["torch", "jax", "tensorflow"]
    )
    listed = {framework["id"]: framework for framework in run_json("list")["frameworks"]}
    assert listed["jax"]["version"]
    assert "--loader stock or gpu" in listed["tensorflow:xla"]["cannot"]


def test_max_is_the_step_that_xla_compiles_and_says_so(tmp_path):
    options = [*TINY, "--framework", "jax,tensorflow", "--tuning", "tuned,max", "--steps", 2, "--rounds", 1]
    cases = run_json("run", write_network(tmp_path), *options, "--out", tmp_path / "run")["cases"]
    applied = {
        (case["axes"]["framework"], case["axes"]["tuning"]): case["evidence"]["applied"] for case in cases
    }
    assert {
        key: (found_there["compiler"], found_there.get("max_runs_as")) for key, found_there in applied.items()
    } == {
        ("jax", "tuned"): ("XLA", None),
        ("jax", "max"): ("XLA", "compiled"),
        ("tensorflow", "tuned"): (None, None),
        ("tensorflow", "max"): ("XLA", "compiled"),
    }


@pytest.fixture(scope="module")
def surveyed():
    return run_json("doctor")["platform"]["software"]["frameworks"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_on_a_gpu(tmp_path, surveyed, framework, precision):
    if "cuda" not in surveyed.get(framework, {}).get("backends", {}):
        pytest.skip(f"needs a build of {framework} for GPUs")
    options = ["--size", "tiny", "--device", "cuda", "--precision", precision, "--quick"]
    report = run_json(
        "run", "convnet", "--framework", f"torch,{framework}", *options, "--out", tmp_path / "run"
    )
    assert {case["kernels"] for case in report["cases"]} == {"cuDNN"}
    assert len({tuple(case["devices"]) for case in report["cases"]}) == 1
    assert by_framework(report)[framework]["evidence"]["applied"]["input_copied_ahead"]
