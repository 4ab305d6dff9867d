import os
import subprocess
import sys

import pytest
from commands import TINY, in_process, run_json, trainmark, write_workload


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "convnett"], "Did you mean 'convnet'"),
        (["run", "--precision", "fp61"], "Did you mean 'fp16'"),
        (["run", "--size", "smal"], "Did you mean 'small'"),
        (["run", "--rounds", "many"], "--rounds"),
        (["run", "--format", "jsn"], "Did you mean 'json'"),
        (["run", "--precison", "fp16"], "--precision"),
        (["run", "--gpus", "8"], "no option --gpus. Use --ranks."),
        (["submit", "--nproc_per_node=8"], "Use --ranks-per-node."),
        (["run", "--nodes", "2"], "`trainmark submit --nodes`"),
        (["run", "--partition=gpu"], "`trainmark submit --partition`"),
        (["data", "make", "--zzz"], "`trainmark data make --help` lists"),
        (["run", "--precision", "fp32", "bf16"], "Write --precision fp32,bf16."),
        (["submit", "--batch=8,", "16", "max", "vae"], "Write --batch 8,16,max."),
        (["selftest", "--ranks", "1", "2"], "--ranks takes one value"),
        (["run", "--precision", "fp32", "convnet", "--skip", "convnet"], "leaves no workload"),
        (["run", "--device", "xpu"], "--device xpu is not available"),
        (["run", "--data", "nowhere"], "does not exist"),
        (["run", "vae", "--device", "cpu", "--data", sys.executable], "no known format"),
        (["run", "--out", "/proc/none/run"], "cannot be written"),
        (["run", "--resume", "."], "not a run folder"),
        (["run", "--resume", ".", "--rounds", "3"], "takes no rounds"),
        (["report", "nowhere"], "not a run folder"),
    ],
)
def test_bad_usage_exits_2_with_one_message_and_leaves_nothing(tmp_path, arguments, words):
    done = in_process(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (2, "", [])
    assert words in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("command", "line", "words"),
    [
        ("run", 'workloads = ["convnett"]', "Did you mean 'convnet'"),
        ("run", 'skip = "vea"', "Did you mean 'vae'"),
        ("run --dry-run", 'cudnn = "off"', "is for GPUs"),
        ("submit --scheduler slurm --ranks 2", "global_batch = 7", "cannot be split evenly"),
    ],
)
def test_a_fault_that_shows_once_a_plan_is_used_names_its_line(tmp_path, command, line, words):
    (tmp_path / "plan.toml").write_text(f'device = "cpu"\nsize = "tiny"\n{line}\n')
    done = in_process(*command.split(), "--plan", "plan.toml", cwd=tmp_path)
    assert (done.returncode, os.listdir(tmp_path)) == (2, ["plan.toml"])
    assert f"plan.toml, line 3 ({line.split()[0]})" in done.stderr
    assert words in done.stderr


def test_a_usage_error_is_the_same_in_a_process_of_its_own(tmp_path):
    """The other tests of usage errors rely on this."""
    real, quick = (call("run", "convnett", cwd=tmp_path) for call in (trainmark, in_process))
    assert real.returncode == quick.returncode == 2
    assert (real.stdout, real.stderr) == (quick.stdout, quick.stderr)


def test_a_typed_fault_is_not_laid_to_the_plan_file(tmp_path):
    (tmp_path / "plan.toml").write_text('skip = "vae"\n')
    done = in_process("run", "--plan", "plan.toml", "--skip", "vea", cwd=tmp_path)
    assert done.stderr.startswith("trainmark: --skip: 'vea'")


def test_a_broken_workload_file_is_refused_with_its_line(tmp_path):
    done = trainmark("run", write_workload(tmp_path, "typo", "def step(:"), *TINY, cwd=tmp_path)
    assert done.returncode == 2
    assert "typo.py, line" in done.stderr


def test_an_allocated_gpu_that_does_not_work_is_no_reason_to_measure_the_cpu(tmp_path):
    done = trainmark("run", "toy_reg", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "GPU-00000000-none"})
    assert done.returncode == 2
    assert "--device cpu" in done.stderr


@pytest.mark.parametrize("name", ["manifest.json", "thesis.tex"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert in_process("run", "--out", tmp_path).returncode == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "precious")]


@pytest.mark.system
def test_without_pytorch_list_works_and_doctor_says_what_to_install(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('No module named torch', name='torch')")
    env = {"PYTHONPATH": str(tmp_path)}
    listed = {workload["name"]: workload for workload in run_json("list", env=env)["workloads"]}
    assert (len(listed), listed["wlm"]["weight"], listed["wlm"]["reads"]) == (43, 8, "text")
    done = trainmark("doctor", env=env)
    assert done.returncode == 1
    assert "pip install torch" in " ".join(done.stdout.split())


def test_doctor_sees_the_jobs_cores_and_the_stack():
    import torch

    cpu = min(os.sched_getaffinity(0))
    platform = run_json("doctor", prefix=["taskset", "-c", str(cpu)])["platform"]
    assert (platform["host"]["usable_cores"], platform["host"]["cpus"]) == (1, [cpu])
    assert platform["software"]["packages"]["torch"] == torch.__version__
    assert "127.0.0.1" in [interface["address"] for interface in platform["host"]["interfaces"]]


def test_a_dry_run_lists_the_cases_and_makes_no_folder(tmp_path):
    preview = run_json("run", "wlm", "resnet50", *TINY, "--batch", "2,4", "--dry-run", cwd=tmp_path)
    assert (len(preview["cases"]), preview["trials"], os.listdir(tmp_path)) == (4, 36, [])
    assert preview["estimated_seconds"] > 36 * 0.2


def test_help_loads_no_heavy_library():
    code = "import sys, trainmark.cli.app; print(*{'torch', 'numpy', 'rich.console'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
