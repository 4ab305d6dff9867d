"""A site's ReFrame set-up: its settings, and tests that derive from the library's."""

import json
import sys
from pathlib import Path

REFRAME = str(Path(sys.executable).with_name("reframe"))
_COMMON = """
    valid_systems = ["*"]
    valid_prog_environs = ["*"]
    num_tasks = {tasks}
    num_tasks_per_node = 1
    expected = parameter([0.01, 1e9])
"""
_CHECKS = """
import reframe as rfm
from trainmark.reframe import pytorch_cnn_check, trainmark_suite_check

@rfm.simple_test
class cnn(pytorch_cnn_check):
{common}
    benchmark_version = "v0.28.1"
    model = "squeezenet1_1"
    batch_size = 2
    num_iters = 2
    num_batches_per_iter = num_warmup_batches = 1
    executable_opts = ["--no-cuda"]

    @run_after("init")
    def set_reference(self):
        entry = (self.expected, -0.05, None, "images/s")
        self.reference = {{"*": {{"throughput_iteration": entry, "throughput_total": entry}}}}

@rfm.simple_test
class suite(trainmark_suite_check):
{common}
    workload = parameter(inherit_params=True, filter_params=lambda names: [n for n in names if n == "wlm"])
    executable_opts = ["--size=tiny", "--quick", "--device=cpu"]

    @run_after("init")
    def set_reference(self):
        self.reference = {{"*": {{"rate": (self.expected, -0.05, None, "sequences/s")}}}}
"""


def reframe_command(folder, scheduler, launcher, tasks):
    partition = {"name": "main", "scheduler": scheduler, "launcher": launcher, "environs": ["builtin"]}
    settings = {"systems": [{"name": "site", "hostnames": [".*"], "partitions": [partition]}]}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "checks.py").write_text(_CHECKS.format(common=_COMMON.format(tasks=tasks)))
    options = [
        "-C",
        folder / "settings.json",
        "-c",
        folder / "checks.py",
        "--prefix",
        folder,
        "--system",
        "site",
    ]
    return ["env", f"HOME={folder}", REFRAME, *options, "--report-file", folder / "report.json", "--run"]


def outcomes(folder):
    """For each test and reference, its result and the phase in which it failed."""
    cases = json.loads((folder / "report.json").read_text())["runs"][0]["testcases"]
    return {
        (case["name"].split()[0], case["expected"]): (case["result"], case["fail_phase"]) for case in cases
    }


FAIR_PASSES_AND_INFLATED_FAILS = {
    (name, expected): outcome
    for name in ("cnn", "suite")
    for expected, outcome in ((0.01, ("pass", None)), (1e9, ("fail", "performance")))
}
