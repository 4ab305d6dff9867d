"""Public logs of today's tools, against the answers that come with them."""

import csv
import os
from pathlib import Path

import pytest
from commands import read_json

pytestmark = pytest.mark.samples
SAMPLES = Path(os.environ.get("TRAINMARK_SAMPLES", ""), "recent")
GIB = 2**30
# The ranks, the last loss, and metrics. Where the ranks are negative, only the sample's notes give them.
TRAININGS = {
    "hf-trainer/2023-alpaca-trainer_state.json": (0, 0.4774, {"rate": 9.279}),
    "hf-trainer/2024-llama2-lora-console.txt": (0, 0.8629, {"rate": 0.178}),
    "megatron/2026-primus-deepseek.log": (8, 9.224617, {"sample_rate": 18.30, "rate": 18.30 * 4096}),
    "megatron/stock-gpt3-excerpt.txt": (0, 10.87129, {"rate": 22.989}),
    "megatron/superbench-megatron-deepspeed.log": (
        16,
        9.927882,
        {"sample_rate": 27.228, "rate": 27.228 * 2048},
    ),
    "mllog/v0.6-transformer-dgx1.txt": (0, None, {"time_to_train_seconds": 1174.865}),
    "mllog/v3.0-resnet-dgxh100.txt": (0, None, {"time_to_train_seconds": 805.361, "rate": 56080.3}),
    "mllog/v5.1-llama31_8b-mi350x.txt": (0, None, {"time_to_train_seconds": 7068.280, "rate": 24.973}),
    "torchtitan/2025-03-llama3-8b-srun-excerpt.txt": (
        -32,
        3.4370,
        {"rate": 32 * 6785, "mfu": 0.3973, "reserved_memory_bytes": 68.57 * GIB},
    ),
    "torchtitan/2025-06-llama3-8b-excerpt.txt": (
        -8,
        7.4659,
        {"rate_per_rank": 6310.5, "reserved_memory_bytes": 30.89 * GIB},
    ),
    "torchtitan/2026-05-qwen3-14b-bf16.log": (
        8,
        10.22765,
        {"rate": 67024, "mfu": 0.35, "reserved_memory_bytes": 168.74 * GIB},
    ),
}
NO_RATE = "hf-trainer/2025-no-summary-trainer_state.json"
# The workload, ranks and number of sizes, and each run's peak out of place with its size in bytes.
COLLECTIVES = {
    "nccl-tests/2021-allreduce-a100x16-mpi-tags.log": ("allreduce", 16, 25, [(127.95, 17179869184)]),
    "nccl-tests/2021-alltoall-a100x8.log": (
        "nccl-tests",
        8,
        29,
        [(224.31, 8589934592)],
    ),  # five rows have size 0
    "nccl-tests/2026-v2.18.0-allgather-excerpt.txt": (
        "allgather",
        2,
        8,
        [(2.25, 16777216), (1.06, 134217728), (2.30, 134217728)],
    ),
}


def test_every_sample_has_an_answer_here():
    with (SAMPLES / "EXPECTED.tsv").open() as file:
        assert {row["file"] for row in csv.DictReader(file, delimiter="\t")} == {
            *TRAININGS,
            *COLLECTIVES,
            NO_RATE,
        }


@pytest.mark.parametrize("name", TRAININGS)
def test_a_training_gives_its_answer(tmp_path, name):
    ranks, loss, metrics = TRAININGS[name]
    options = ["--ranks", str(-ranks)] if ranks < 0 else []
    [case] = read_json("import", SAMPLES / name, "--out", tmp_path, *options)["cases"]
    assert (case["axes"]["ranks"] or 0, case["verified"]) == (abs(ranks), False)
    assert {name: case["metrics"][name]["value"] for name in metrics} == pytest.approx(metrics, rel=2e-4)
    assert [value for _, value in case["observations"][0]["curve"][-1:]] == ([loss] if loss else [])


def test_a_trainer_without_a_summary_has_no_rate(tmp_path):
    [case] = read_json("import", SAMPLES / NO_RATE, "--out", tmp_path, code=1)["cases"]
    assert (case["status"], case["rate"]) == ("failed", None)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_nccl_tests_give_their_peaks(tmp_path, name):
    workload, ranks, sizes, peaks = COLLECTIVES[name]
    cases = read_json("import", SAMPLES / name, "--out", tmp_path)["cases"]
    assert [(case["workload"], case["axes"]["ranks"], len(case["rounds"])) for case in cases] == [
        (workload, ranks, len(peaks))
    ] * sizes
    for run, peak in enumerate(peaks):
        rows = [
            (case["rounds"][run]["metrics"]["out_of_place_rate"], 1024 * (case["axes"]["batch"] or 0))
            for case in cases
        ]
        assert max(rows) == peak
