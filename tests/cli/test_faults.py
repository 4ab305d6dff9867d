"""Workloads built to go wrong, through the real command. One run holds many, as a failure must not spread."""

import pytest
from commands import TINY, by_workload, processes_naming, read_json, run_json, write_workload

# name: (changed methods, status, words of the reason)
FAULTS = {
    "crashes": ("def loss(self, batch): raise KeyError('planted')", "failed", "KeyError: 'planted'"),
    "segfaults": ("def loss(self, batch): os.kill(os.getpid(), signal.SIGSEGV)", "failed", "SIGSEGV"),
    "is_killed": ("def loss(self, batch): os.kill(os.getpid(), signal.SIGKILL)", "failed", "SIGKILL"),
    "exits_quietly": ("def loss(self, batch): os._exit(0)", "failed", "exited with code 0"),
    "lacks_a_package": ("import no_such_package", "failed", "module no_such_package is missing"),
    "exhausts_memory": ("def loss(self, batch): return torch.empty(2**48)", "oom", "--batch"),
    "counts_nothing": (
        "def step(self, batch, trainer): super().step(batch, trainer)",
        "failed",
        "number of items",
    ),
    "goes_nan_late": (
        "def loss(self, batch): return super().loss(batch) * (float('nan') if self.steps > 3 else 1)",
        "invalid",
        "not finite",
    ),
    "never_learns": ("def loss(self, batch): return 0 * super().loss(batch)", "invalid", "did not change"),
    "stops_training": (
        "def step(self, batch, trainer): return 8 if self.steps else super().step(batch, trainer)",
        "invalid",
        "no matrix",
    ),
    "leaves_autocast": (
        """
        default_precision = "bf16"
        def loss(self, batch):
            with torch.autocast("cpu", enabled=False):
                return super().loss(batch)
        """,
        "invalid",
        "100% ran in fp32",
    ),
    "enters_autocast": (
        """
        def loss(self, batch):
            with torch.autocast("cpu"):
                return super().loss(batch)
        """,
        "invalid",
        "100% ran in bf16",
    ),
    "loosens_fp32": (
        "def batches(self): torch.set_float32_matmul_precision('medium'); return super().batches()",
        "invalid",
        "asked for was fp32",
    ),
    "loosens_fp32_late": (
        """
        def loss(self, batch):
            if self.steps > 2:
                torch.set_float32_matmul_precision("medium")
            return super().loss(batch)
        """,
        "invalid",
        "asked for was fp32",
    ),
    "does_no_arithmetic": (
        "def loss(self, batch): return self.model.module.weight.sum()",
        "invalid",
        "no matrix",
    ),
    "computes_elsewhere": (
        """
        def loss(self, batch):
            torch.ones(64, 64, device="meta") @ torch.ones(64, 64, device="meta")
            return super().loss(batch)
        """,
        "invalid",
        "the device meta",
    ),
    "overflows_often": (
        """
        default_precision = "fp16"
        def loss(self, batch):
            loss = super().loss(batch)
            if self.steps % 4 == 0:
                loss.register_hook(lambda gradient: gradient * float("inf"))
            return loss
        """,
        "invalid",
        "loss scaler skipped",
    ),
    "stalls": (
        "def loss(self, batch): return super().loss(batch) * (self.steps < 2)",
        "invalid",
        "did not change",
    ),
    "casts_late": (
        """
        def loss(self, batch):
            with torch.autocast("cpu", enabled=self.steps > 1):
                return super().loss(batch)
        """,
        "invalid",
        "100% ran in bf16",
    ),
    "updates_a_module": (
        "def step(self, x, trainer): trainer.update(self.model.module, 0)",
        "failed",
        "takes a Part",
    ),
    "wants_tf32": ("default_precision = 'tf32'", "unsupported", "Ampere"),
}
LEAVES_A_CHILD = """
def build(self):
    super().build()
    self.details["odd"] = float("nan")
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", __file__], start_new_session=True)
"""
RANK_FAULTS = {
    "skips_the_exchange": (
        "def loss(self, batch): return self.model.module(batch).square().mean()",
        "invalid",
        "different parameters",
    ),
    "one_rank_dies": (
        "def loss(self, batch): return os.abort() if self.rank and self.steps > 2 else super().loss(batch)",
        "failed",
        "rank 1: it was killed by SIGABRT",
    ),
    "one_rank_raises": (
        "def loss(self, batch): return super().loss(batch) + 1 / (1 - self.rank)",
        "failed",
        "rank 1: ZeroDivisionError",
    ),
    "one_rank_hangs": (
        "def batches(self): time.sleep(600 * self.rank); return super().batches()",
        "timeout",
        "rank 1 did not finish building",
    ),
}


def run_faults(folder, faults, *options):
    files = [write_workload(folder, name, changes) for name, (changes, _, _) in faults.items()]
    files.append(write_workload(folder, "healthy", LEAVES_A_CHILD))
    options = ("--no-interleave", "--out", folder / "run", *options)
    return run_json("run", *files, *TINY, "--steps", 12, *options, code=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def report(folder):
    return run_faults(folder, FAULTS, "--rounds", 3)


@pytest.fixture(scope="module")
def rank_report(folder):
    (folder / "ranks").mkdir()
    return run_faults(folder / "ranks", RANK_FAULTS, "--rounds", 1, "--ranks", 2, "--timeout", 8)


@pytest.mark.parametrize("name", [*FAULTS, *RANK_FAULTS])
def test_a_fault_gets_its_status_and_cause(report, rank_report, name):
    _, status, words = {**FAULTS, **RANK_FAULTS}[name]
    case = by_workload(report if name in FAULTS else rank_report)[name]
    assert (case["status"], case["rate"], case["rates"]) == (status, None, []), case["reason"]
    assert words in case["reason"]
    assert "\n" not in case["reason"]


def test_the_other_cases_go_on_and_only_one_that_keeps_failing_is_dropped(report, rank_report):
    cases = by_workload(report)
    assert [len(cases[name]["rounds"]) for name in ("healthy", "crashes", "wants_tf32")] == [3, 2, 1]
    assert report["complete"]
    assert cases["healthy"]["status"] == by_workload(rank_report)["healthy"]["status"] == "ok"


def test_the_full_log_is_kept_and_shows_where_it_hung(folder, report, rank_report):
    assert "Traceback" in (folder / "run" / by_workload(report)["crashes"]["log"] / "rank0.log").read_text()
    hung = folder / "ranks" / "run" / by_workload(rank_report)["one_rank_hangs"]["log"] / "rank1.log"
    assert "in batches" in hung.read_text()


def test_no_process_is_left_behind(folder, report, rank_report):
    assert processes_naming(folder) == []


def test_reading_a_run_with_failures_is_a_success(folder, report):
    assert read_json("report", folder / "run") == report


@pytest.mark.system
def test_a_missing_package_fails_only_the_workloads_that_need_it(tmp_path):
    (tmp_path / "ale_py.py").write_text("raise ModuleNotFoundError('No module named ale_py', name='ale_py')")
    options = ["--quick", "--out", tmp_path / "run"]
    cases = by_workload(
        run_json("run", "atari", "cart", *TINY, *options, env={"PYTHONPATH": str(tmp_path)}, code=1)
    )
    assert [case["status"] for case in cases.values()] == ["failed", "ok"]
    assert "pip install ale-py" in cases["atari"]["reason"]
