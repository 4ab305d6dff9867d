"""The strategies on NCCL, with values. As one rank of eight, each absent peer holds what this one holds."""

import json
import os
import subprocess
import sys

import embedding_rows
import pytest
from commands import run_json
from counting import count

from trainmark.plan.options.strategies import STRATEGIES

pytestmark = pytest.mark.simulated
# Horovod brings its own NCCL calls, and cannot be built without a CUDA compiler.
NAMES = [name for name in STRATEGIES if not name.startswith("horovod")]


@pytest.mark.parametrize("micro_batch", [None, 1])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_strategy_trains_as_one_rank_of_eight(gpu, precision, micro_batch):
    trial = {"name": "gpt", "precision": precision, "steps": 12}
    trials = [{**trial, "ranks": 8, "strategy": name, "micro_batch": micro_batch} for name in NAMES]
    alone, *results = count(gpu(alone=True), trial, *trials)
    gradient_bytes = 4 * alone["parts"][0]["parameters"]
    for name, result in zip(NAMES, results, strict=True):
        assert result["status"] == "ok", result["error"]
        [part] = result["parts"]
        assert part["weights_changed"], name
        assert part["non_finite_losses"] == 0, name
        assert result["syncs"] == 0, name
        assert result["exchange"]["bytes_per_step"] == pytest.approx(result["nccl_bytes"], rel=0.01), name
        if name != "fsdp":  # whose weights are eight times this rank's shard
            assert part["loss_at_steps"] == pytest.approx(alone["parts"][0]["loss_at_steps"], rel=1e-3), name
            share = {"none": 0, "ddp-fp16": 0.5}.get(name, 1)
            assert result["nccl_bytes"] == pytest.approx(share * 2 * 7 / 8 * gradient_bytes, rel=0.01), name


def test_two_ranks_send_one_row_for_each_lookup_and_never_wait_for_the_device(gpu, tmp_path):
    command = [sys.executable, embedding_rows.__file__, tmp_path / "store"]
    done = subprocess.run(
        command, env={**os.environ, **gpu(count=2)}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    # Both ranks together look up 28, 44 and 36 of the 500 rows, and the third step sends the whole table.
    # A row has 32 bytes, and the ranks agree on it with one byte in each of the four steps.
    saved_bytes = 32 * (3 * 500 - 28 - 44 - 36) - 4 * 500
    for found in json.loads(done.stdout):
        assert found["rows"]["weights"] == pytest.approx(found["ddp"]["weights"], abs=1e-6)
        assert found["rows"]["syncs"] == 0
        assert found["dense"]["nccl_bytes"] - found["rows"]["nccl_bytes"] == saved_bytes


def test_two_ranks_train_alike_at_max_and_with_fsdp_in_half_precision(gpu, tmp_path):
    options = ["--ranks", 2, "--strategy", "ddp,fsdp", "--tuning", "tuned,max", "--steps", 20, "--rounds", 1]
    report = run_json("run", "gpt", "--size", "tiny", *options, "--out", tmp_path, env=gpu(count=2))
    first, *others = (case["evidence"]["trained"]["parts"][0]["loss_at_steps"] for case in report["cases"])
    assert others == pytest.approx([first] * 3, rel=0.005)
    applied = [case["evidence"]["applied"].get("techniques") for case in report["cases"]]
    assert applied == [None, ["compiled step", "compiled optimizer"], None, ["compiled step"]]
