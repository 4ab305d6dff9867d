"""Today's tools: each format's result, and each way in which its log can mislead."""

import json
import math

import pytest
import recent_logs as recent
from logs import read, save

from trainmark.errors import UserError
from trainmark.importers.registry import READERS, read_log, read_paths
from trainmark.importers.runs import supply
from trainmark.plan.options.import_options import ImportOptions

LARGE = 1 << 28
OUT_OF_PLACE, IN_PLACE = (LARGE / (10 + LARGE / speed) / 1e3 for speed in (100_000, 125_000))
# The tool, workload, ranks, unit and rate, worked out by hand.
ANSWERS = {
    "nccl-tests": ("nccl-tests", "allreduce", 4, "GB", 1.5 * IN_PLACE),
    "torchtitan": ("torchtitan", "llama3-8B", 8, "tokens", 8 * 1200),
    "megatron": ("megatron", None, 2, "tokens", 8 * 100 / 0.4),
    "trainer console": ("hf-trainer", None, None, "samples", 16),
    "trainer state": ("hf-trainer", None, None, "samples", 16),
    "mllog": ("mllog", "resnet", None, "samples", 20),
    "vllm": ("vllm", "org/M", None, "tokens", 500),
    "vllm json": ("vllm", "org/M", None, "tokens", 500),
    "sglang": ("sglang", "org/M", None, "tokens", 500),
    "sglang json": ("sglang", "org/M", None, "tokens", 500),
}
DISGUISES = {
    "plain": lambda text: text,
    "srun": lambda text: "".join(f" 3: {line}\n" for line in text.split("\n")),
    "mpirun": lambda text: "".join(f"[1,0]<stdout>:{line}\n" for line in text.split("\n")),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


def read_folder(folder):
    notes = []
    return read_paths([folder], ImportOptions(), notes.append), notes


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", recent.CLEAN)
def test_a_log_gives_its_answer(tmp_path, name, disguise):
    [found] = read(tmp_path, DISGUISES[disguise](recent.CLEAN[name]))
    *facts, rate = ANSWERS[name]
    assert [found.tool, found.workload, found.ranks, found.unit] == facts
    assert (found.status, found.cut_short, found.rate) == ("ok", False, pytest.approx(rate, rel=1e-4))
    assert found.is_inference == (found.tool in ("vllm", "sglang"))


@pytest.mark.parametrize("name", recent.CLEAN)
def test_the_ends_of_blocks_do_not_matter(name):
    data = recent.CLEAN[name].encode()
    assert read_log("log", data.splitlines(keepends=True), READERS, {}) == read_log(
        "log", [data], READERS, {}
    )


@pytest.mark.parametrize("name", recent.CLEAN)
def test_a_truncated_log_has_the_right_rate_or_says_that_it_is_cut_short(name):
    data = recent.CLEAN[name].encode()
    for end in range(0, len(data), 3):
        for found in read_log("log", [data[:end]], READERS, {}):
            assert (
                found.rate is None
                or found.cut_short
                or found.rate == pytest.approx(ANSWERS[name][-1], rel=1e-4)
            ), end


def test_all_formats_can_share_a_file(tmp_path):
    names = [name for name in recent.CLEAN if name not in ("mllog", "trainer state") and "json" not in name]
    found = read(tmp_path, "".join(recent.CLEAN[name] for name in names))
    assert [one.rate for one in found] == pytest.approx([ANSWERS[name][-1] for name in names], rel=1e-4)


def test_each_size_of_nccl_tests_is_a_result_and_the_average_is_none(tmp_path):
    small, medium, large = read(tmp_path, recent.nccl(sizes=(0, 512, 1 << 20, LARGE)))
    assert [(one.batch, one.setting) for one in (small, medium, large)] == [
        (None, "512 B"),
        (1024, None),
        (262144, None),
    ]
    assert small.rate == pytest.approx(1.5 * 512 / 10e-6 / 1e9, rel=1e-3)  # the log prints 0.08
    assert large.metrics["out_of_place_rate"] == pytest.approx(1.5 * OUT_OF_PLACE, abs=0.01)


def test_a_collective_has_the_placement_and_the_size_of_its_probe(tmp_path):
    size = LARGE // 3 // 16 * 16 * 3
    [found] = read(tmp_path, recent.nccl("all_gather_perf_mpi", 3, 2 / 3, [size]))
    assert (found.workload, found.batch, found.rate) == (
        "allgather",
        262144,
        pytest.approx(OUT_OF_PLACE * 2 / 3, abs=0.01),
    )


def test_the_newest_columns_of_nccl_tests_are_passed_over(tmp_path):
    [found] = read(tmp_path, recent.nccl(sizes=[LARGE], kind="bfloat16", more="  1.00  2.00  3.00  4.00"))
    assert (found.rate, found.setting) == (pytest.approx(1.5 * IN_PLACE, abs=0.01), "bfloat16")


def test_an_unnamed_collective_is_named_only_where_no_other_fits(tmp_path):
    assert read(tmp_path, recent.nccl(None))[0].workload == "allreduce"
    for ranks, factor in ((2, 1.0), (4, 0.75)):
        first, second = read(tmp_path, recent.nccl(None, ranks, factor, [LARGE]) * 2)
        assert first.workload is None
        assert first.setting != second.setting
        assert "--workload" in first.remarks[0]


def test_the_name_that_a_user_gives_a_collective_must_fit_its_bandwidths(tmp_path):
    log = recent.nccl(None, 4, 0.75, [LARGE])
    [found] = supply(read(tmp_path, log, workload="all_to_all"), ImportOptions(workload="all_to_all"), print)
    assert (found.workload, found.setting, found.status) == ("alltoall", None, "ok")
    assert "not 1.5 times" in read(tmp_path, log, workload="allreduce")[0].reason


def test_a_row_that_other_output_broke_is_left_out(tmp_path):
    found = read(tmp_path, recent.nccl().replace("-1  ", "-1n1:7:7 [0] NCCL INFO Launch mode\n  ", 1))
    assert [one.batch for one in found] == [1024, 262144]
    assert "NCCL_DEBUG" in found[0].remarks[0]


def test_torchtitans_ranks_repeat_a_step_in_any_order(tmp_path):
    log = recent.torchtitan()
    late_rank = log.replace("4.00GiB", "6.00GiB").replace("loss:  2.5000", "loss: -1.0000")
    for text in (
        log + late_rank,
        "".join(map("".join, zip(late_rank.splitlines(True), log.splitlines(True), strict=True))),
    ):
        [found] = read(tmp_path, text)
        assert found.readings == [(11, 8000), (21, 9600), (31, 16000)]
        assert found.metrics == {"rate_per_rank": 1200, "mfu": 0.4, "reserved_memory_bytes": 6 * 2**30}
        assert {loss for _, loss in found.curve} == {2.5}


@pytest.mark.parametrize("more", [{}, {"mesh": None}])
def test_a_later_run_of_torchtitan_is_another_result(tmp_path, more):
    found = read(tmp_path, recent.torchtitan(**more) + recent.torchtitan(hour=11, **more), ranks=8)
    assert [one.rate for one in found] == [9600, 9600]


def test_an_older_torchtitan_that_was_resumed_warms_up_again(tmp_path):
    log = recent.torchtitan("2-D device mesh with ['dp_shard', 'tp'], [3, 2]", start=501).replace(
        "tps", "wps"
    )
    [found] = read(tmp_path, log)
    assert (found.ranks, found.tp, found.rate) == (6, 2, 7200)


@pytest.mark.parametrize("mfu", ["N/A", "563.00%"])
def test_an_mfu_that_cannot_be_right_is_left_out(tmp_path, mfu):
    [found] = read(tmp_path, recent.torchtitan(mfu=mfu))
    assert (found.rate, "mfu" in found.metrics) == (9600, False)


@pytest.mark.parametrize(
    ("log", "steps"),
    [
        (recent.megatron_iterations(steps=(10, 20, 30, 40)), [20, 30, 40]),
        (recent.megatron_iterations(steps=(110, 120, 130, 140)), [110, 120, 130, 140]),
        (
            recent.megatron_arguments() + recent.megatron_iterations(steps=(110, 120, 130, 140)),
            [120, 130, 140],
        ),
        (recent.megatron_iterations(("9000.0", "5000.0", "400.0/400.0", "100.0/250.0")), [3, 4]),
        (
            recent.megatron_iterations(["1.0"] * 2, (1, 2), loss="")
            + recent.megatron_iterations(["100.0"], [3]),
            [3],
        ),
    ],
    ids=["the first interval", "an excerpt", "resumed", "now and mean", "skipped by the scaler"],
)
def test_megatrons_warm_up_is_left_out(tmp_path, log, steps):
    [found] = read(tmp_path, log, unit="samples")
    assert [step for step, _ in found.readings] == steps
    assert found.readings[-1][1] == pytest.approx(80)


def test_megatron_counts_samples_and_tokens(tmp_path):
    deepspeed = "[INFO] [config.py:978:print]   world_size ................... 1\n"
    log = recent.megatron_arguments(fp8="hybrid") + deepspeed + recent.megatron_iterations()
    for found in read(tmp_path, log * 2, unit="samples"):
        assert (found.rate, found.ranks, found.precision) == (20, 2, "fp8")
        assert found.metrics == {"sample_rate": 20, "token_rate": 2000}
    assert "length of its sequences" in read(tmp_path, recent.megatron_iterations(), unit="tokens")[0].reason


def test_gpt_neox_states_its_samples_instead_of_its_batch(tmp_path):
    line = " samples/sec: {} | iteration {}/ 30 | elapsed time per iteration (ms): 9.0 | lm_loss: 2.5E+00 |\n"
    [found] = read(tmp_path, line.format(1.0, 10) + line.format(30.0, 20) + line.format(50.0, 30))
    assert (found.rate, found.curve[-1]) == (40, (30, 2.5))


def test_a_trainers_folder_and_console_are_one_run(tmp_path):
    (tmp_path / "checkpoint-10").mkdir()
    save(tmp_path / "checkpoint-10", recent.trainer_state(10, has_summary=False), "trainer_state.json")
    save(tmp_path, recent.trainer_state(), "trainer_state.json")
    save(tmp_path, recent.trainer_console() + "  train_samples_per_second =     16.0\n", "train.log")
    [found], notes = read_folder(tmp_path)
    assert (found.rate, found.batch, len(notes)) == (16, 8, 2)
    assert "evaluations" in found.remarks[0]


def test_two_trainings_in_one_console_are_two_results(tmp_path):
    found = read(tmp_path, recent.trainer_console() + recent.trainer_console(rate=20.0))
    assert [one.rate for one in found] == [16, 20]


@pytest.mark.system
def test_a_real_trainer_prints_and_saves_what_is_read(tmp_path, capsys):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    rows = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 24
    arguments = transformers.TrainingArguments(
        str(tmp_path), use_cpu=True, num_train_epochs=2, per_device_train_batch_size=4, logging_steps=3,
        eval_strategy="epoch", save_strategy="epoch", report_to=[],
    )  # fmt: skip
    trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=rows, eval_dataset=rows)
    metrics = trainer.train().metrics
    trainer.log_metrics("train", metrics)
    trainer.save_state()
    [printed] = read(tmp_path, capsys.readouterr().out)
    [saved], _ = read_folder(tmp_path)
    assert (
        saved.rate
        == metrics["train_samples_per_second"]
        == pytest.approx(48 / metrics["train_runtime"], rel=0.01)
    )
    assert printed.rate == pytest.approx(saved.rate, rel=0.001)
    assert (saved.batch, [step for step, _ in saved.curve], len(printed.curve)) == (4, [3, 6, 9, 12], 4)


def test_only_a_success_of_mlperf_has_a_time_to_train(tmp_path):
    runs = [("success", 600), (None, 0), ("aborted", 100), ("success", 700)]
    log = "".join(
        recent.mllog(1_700_000_000 + 1000 * n, seconds, status) for n, (status, seconds) in enumerate(runs)
    )
    found = read(tmp_path, log + recent.megatron_iterations())
    assert [one.metrics.get("time_to_train_seconds") for one in found] == [600, None, None, 700]
    assert [one.setting for one in found] == [None, "no success", "no success", None]
    assert {(one.ranks, one.device_model) for one in found} == {(None, "2xBig Box")}


def test_mlperf_without_a_throughput_counts_runs(tmp_path):
    log = (
        ':::MLL 100.000 run_start: {"value": null, "metadata": {}}\n'
        ':::MLL 350.000 run_stop: {"value": null, "metadata": {"status": "success"}}\n'
    )
    [found] = read(tmp_path, log)
    assert (found.rate, found.unit, found.metrics) == (1 / 250, "runs", {"time_to_train_seconds": 250})


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_servers_printed_and_saved_results_agree_and_count_once(tmp_path, name):
    for form in (name, f"{name} json"):
        [found] = read(tmp_path, recent.CLEAN[form])
        assert (found.metrics["ttft_seconds_p50"], found.metrics["tpot_seconds_p50"]) == (0.04, 0.008)
        assert found.metrics.get("goodput") == (4 if name == "vllm" else None)
        load = "8 at once" if name == "vllm" else "4 a second"
        assert found.setting == f"20 requests, {load}, about 1000 tokens in and 100 out"
    save(tmp_path, recent.CLEAN[name], "printed")
    assert len(read_folder(tmp_path)[0]) == 1


def test_results_at_different_loads_differ_in_their_setting(tmp_path):
    log = (
        recent.vllm(8)
        + recent.vllm(None)
        + recent.sglang_json(2.0)
        + recent.sglang_json(math.inf, completed=30)
    )
    bare_table = recent.vllm(failed=None).partition("concurrency: 8\n")[2]
    assert len({one.setting for one in read(tmp_path, log + bare_table * 2)}) == 6


def test_the_details_of_a_saved_result_do_not_matter(tmp_path):
    texts = ['ValueError: Segmentation fault "completed": 1, ' + "a" * 5000] * 400  # over two blocks
    for log in (
        recent.vllm_json(generated_texts=texts),
        recent.sglang_json(generated_texts=texts, errors=[""] * 20),
    ):
        for text in (log, json.dumps(json.loads(log), indent=4, sort_keys=True)):
            [found] = read(tmp_path, text)
            assert (found.rate, found.metrics["ttft_seconds_p50"]) == (500.001, 0.04)


FAULTS = {
    "wrong values at 512 bytes": ("invalid", recent.nccl(wrong=3)),
    "found wrong values": ("invalid", recent.nccl().replace(": 0 OK", ": 2 FAILED")),
    "one rank": ("invalid", recent.nccl(ranks=1, factor=0)),
    "Test NCCL failure": (
        "failed",
        recent.nccl().partition("# Out")[0] + "n1: Test NCCL failure common.cu:9\n",
    ),
    "1,200 tokens/s for each device": ("invalid", recent.torchtitan(mesh=None)),
    "not finite": ("invalid", recent.torchtitan(loss="nan")),
    "no step after its warm-up": ("failed", recent.torchtitan().partition("step: 11")[0]),
    "out of memory": ("oom", recent.megatron_arguments() + "torch.OutOfMemoryError: CUDA out of memory\n"),
    "NaN or inf) by step 1": (
        "invalid",
        recent.megatron_iterations().replace("nan iterations:   0", "nan iterations:   1"),
    ),
    "return code = 1": ("failed", recent.megatron_iterations(total=9) + "[...] exits with return code = 1\n"),
    "not rates of training": ("failed", recent.trainer_state(has_summary=False)),
    "stopped early": ("invalid", recent.trainer_state(steps=40)),
    "was resumed": (
        "invalid",
        "***** Running training *****\nTotal optimization steps = 100\n"
        "Continuing training from global step 60\n" + recent.trainer_console(),
    ),
    "gradients are NaN": (
        "invalid",
        recent.trainer_console().replace("2.5, 'grad_norm': 1.0", "0.0, 'grad_norm': nan"),
    ),
    "status 'aborted'": ("invalid", recent.mllog(status="aborted")),
    "no run_stop": ("invalid", recent.mllog(status=None)),
    "3 of its 20 requests failed": ("invalid", recent.vllm(completed=17, failed=3)),
    "2 of its 20 requests failed": ("invalid", recent.vllm(completed=18, failed=None)),
    "1 of its 20 requests failed": ("invalid", recent.sglang(completed=19)),
    "4 of its 20 requests failed": ("invalid", recent.vllm_json(completed=16)),
    "some of its requests failed": ("invalid", recent.sglang_json(errors=["", "refused"])),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_faulty_run_has_no_figures(tmp_path, reason):
    status, log = FAULTS[reason]
    for found in read(tmp_path, log):
        assert (found.status, found.rate, found.metrics) == (status, None, {})
        assert reason in found.reason


@pytest.mark.parametrize(
    "text",
    [
        "***** Running training *****\n{'loss': 2.5, 'step': 3}\n",
        "Building 1-D device mesh with ['dp'], [4]\n",
        '{"backend": "nccl", "request_rate": 3, "date": "today"}\n',
        ':::MLLOG {"key": "loadgen_version", "value": "4.1", "time_ms": 0.5}\n',
    ],
)
def test_another_programs_output_is_in_no_known_format(tmp_path, text):
    with pytest.raises(UserError, match="no result in a known format"):
        read(tmp_path, text)
