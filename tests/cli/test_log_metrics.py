"""The metrics of logs and of commands, from the import or the run to every command that reads them."""

import os
import re
import shutil

import pytest
import recent_logs as recent
from commands import ROOT, TINY, by_workload, in_process, read_json, run_json
from logs import save
from runs import plan_setup, platform, write_run

import trainmark
from trainmark.analysis.compare.scaling import find_scaling
from trainmark.analysis.report import make_report
from trainmark.errors import UserError
from trainmark.importers.command_output import judge_output
from trainmark.plan.files.suite import load_suite
from trainmark.store.sharing.archive import read_run

LATENCY = """metrics.latency = {pattern = 'took (\\S+) ms', unit = "ms", better = "lower"}\n"""
DECODE = f"""
[workloads.decode]
command = ["sh", "-c", "echo rate 5 took {{batch}}0 ms took 1 ms took 900 ms right 0.1 right 0.75"]
batch = 2
rate = 'rate (\\S+)'
inference = true
{LATENCY}
metrics.Accuracy = {{pattern = 'right (\\S+)', unit = "share", better = "Higher", take = "last"}}
"""


def imported(folder, name, log, *options):
    read_json("import", save(folder, log, f"{name}.log"), "--out", folder / "runs" / name, *options)
    return folder / "runs" / name


def comparisons(*arguments):
    return [found for found in read_json("compare", *arguments)["comparisons"] if found["ratio"]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A real run of commands, of which one is the example's, with a stand-in for vLLM."""
    folder = tmp_path_factory.mktemp("commands")
    save(folder, f"#!/bin/sh\ncat <<'END'\n{recent.vllm()}END\n", "vllm").chmod(0o755)
    suite = save(folder, (ROOT / "examples" / "serving.toml").read_text() + DECODE, "suite.toml")
    options = ["--suite", suite, "--batch", "2,3", "--rounds", "1", "--out", folder / "runs" / "first"]
    report = run_json("run", *TINY, *options, env={"PATH": f"{folder}:{os.environ['PATH']}"})
    return folder / "runs" / "first", report


def test_a_commands_metrics_reach_its_report_and_its_paired_comparisons(run):
    path, report = run
    metrics = by_workload(report)["decode"]["metrics"]
    assert metrics["latency"] == {"value": 30, "low": None, "high": None, "unit": "ms", "better": "lower"}
    assert (metrics["accuracy"]["value"], metrics["accuracy"]["unit"]) == (0.75, "share")
    [paired] = report["comparisons"]
    assert (paired["metrics"]["latency"]["ratio"]["value"], paired["metrics"]["latency"]["better"]) == (
        1.5,
        "lower",
    )
    assert all(case["inference"] for case in report["cases"])
    text = in_process("report", path).stdout
    assert all(name in text for name in ("latency", "accuracy", "ttft_seconds_p99", "within ttft 500 ms"))


def test_a_commands_metrics_are_columns_of_the_frame_of_trials(run):
    trials = trainmark.load(run[0]).to_pandas(rounds=True)
    assert [*trials[trials.workload == "decode"].latency] == [20, 30]


def test_the_example_for_serving_has_the_formats_metrics_and_its_own(run):
    metrics = by_workload(run[1])["many_users"]["metrics"]
    assert [metrics[name]["value"] for name in ("rate", "ttft_seconds_p50", "itl_p99")] == [500, 0.04, 12]


def test_a_commands_metric_is_compared_checked_and_tracked(run, tmp_path):
    path, _ = run
    assert [found["other_value"]["value"] for found in comparisons(path, path, "--metric", "latency")] == [
        20,
        30,
    ]
    history = read_json("history", path.parent, "--metric", "latency")
    assert (history["better"], [series["points"][0]["value"] for series in history["series"]]) == (
        "lower",
        [20, 30],
    )
    for command in (("compare", path, path), ("history", path.parent)):
        assert "latency" in in_process(*command, "--metric", "latency", "--format", "html").stdout
        assert "Did you mean 'latency'" in in_process(*command, "--metric", "latancy").stderr

    references = in_process("reference", path, "--metric", "latency").stdout
    assert "unverified" in references

    def results(text, code):
        verdict = read_json("check", path, "--reference", save(tmp_path, text, "references.toml"), code=code)
        return [check["result"] for check in verdict["checks"] if check["metric"] == "latency"]

    assert results(references, 0) == ["pass", "pass"]
    assert results(references.replace("= 20.0", "= 10.0").replace("= 30.0", "= 90.0"), 1) == ["miss", "pass"]
    assert results(references.replace('"lower"', '"higher"'), 1) == ["error", "error"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(\\S+) ms", "\\S+ ms", "one pair of brackets"),
        (', better = "lower"', "", "better.*missing"),
        ('"lower"', '"lowest"', "Did you mean 'lower'"),
        ("metrics.latency", "metrics.rate", "another name"),
        ("metrics.latency", "metrics.'a,b'", "starts with a letter"),
        ("metrics.latency", "metrics.accuracy", "given twice"),
    ],
)
def test_a_mistake_in_a_metric_is_explained(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        load_suite(str(save(tmp_path, DECODE.replace(old, new), "suite.toml")))


@pytest.mark.parametrize(
    ("keys", "outputs", "answer"),
    [
        (
            "format = 'megatron'",
            [recent.megatron_arguments() + "[after training is done]", recent.megatron_iterations(total=9)],
            2000,
        ),
        ("format = 'megatron'\nunit = 'samples'", [recent.megatron_iterations()], 20),
        ("format = 'torchtitan'", [recent.torchtitan(mesh=None)] * 2, 2400),
        ("format = 'hf-trainer'", [recent.trainer_console(), ""], 16),
        ("format = 'mllog'", [recent.mllog()], 1 / 600),
        ("format = 'mllog'\nunit = 'images'", [recent.mllog()], 20),
        ("format = 'sglang'", [recent.sglang(completed=19)], "1 of its 20 requests failed"),
        ("format = 'nccl-tests'\nbatch = 1024", [recent.nccl(ranks=2, factor=1), ""], 57.02),
        ("format = 'nccl-tests'", [recent.nccl(ranks=2, factor=1), ""], "several sizes"),
        (f"rate = 'rate (\\S+)'\n{LATENCY}", ["rate 5"], "no latency like"),
        (f"rate = 'rate (\\S+)'\n{LATENCY}", ["rate 5 took nan ms"], "latency is nan"),
    ],
    ids=lambda value: value.split("'")[1] if str(value).startswith(("format", "rate =")) else "",
)
def test_the_outputs_of_a_commands_ranks_make_one_result(tmp_path, keys, outputs, answer):
    suite = save(tmp_path, f"[workloads.vae]\n[workloads.program]\ncommand = 'true'\n{keys}\n", "suite.toml")
    _, case = plan_setup(suite=str(suite), ranks=[len(outputs)], device="cpu").cases
    found = judge_output(case, "cuda", [save(tmp_path, text, f"{n}.log") for n, text in enumerate(outputs)])
    assert answer in found.reason if isinstance(answer, str) else found.rate == pytest.approx(answer)


def test_nccl_tests_are_compared_with_a_probe_at_the_same_size_only(tmp_path):
    ours = tmp_path / "ours"
    write_run(ours, lambda *_: 114.04e9, workloads=["allreduce"], batch=[1024], ranks=[2], device="cpu")
    theirs = imported(tmp_path, "sweep", recent.nccl(ranks=2, factor=1))
    [found] = comparisons(theirs, ours)
    assert (found["unit"], found["baseline_rate"]["value"]) == ("GB/s", 57.02)
    assert found["ratio"]["value"] == pytest.approx(found["other_rate"]["value"] / 57.02)
    other_size = imported(tmp_path, "large", recent.nccl(ranks=2, factor=1, sizes=[1 << 28]))
    assert "no case in common" in in_process("compare", other_size, ours).stderr


def test_a_logs_metric_is_compared_checked_and_tracked_at_the_same_load(tmp_path):
    before = imported(tmp_path, "before", recent.vllm(8) + recent.vllm(16), "--date", "2026-01-01")
    after = imported(tmp_path, "after", recent.vllm(8, ttft="60.00", limit=900), "--date", "2026-01-02")
    report = read_json("report", before)
    assert ([case["inference"] for case in report["cases"]], report["comparisons"]) == ([True, True], [])
    metric = ("--metric", "ttft_seconds_p50")
    assert [found["ratio"]["value"] for found in comparisons(before, after, *metric)] == [pytest.approx(1.5)]
    assert "within ttft 900 ms" in in_process("compare", before, after, "--metric", "goodput").stderr
    series = read_json("history", tmp_path / "runs", *metric)["series"]
    assert sorted([point["value"] for point in one["points"]] for one in series) == [[0.04], [0.04, 0.06]]
    references = save(tmp_path, in_process("reference", before, *metric).stdout, "references.toml")
    assert read_json("check", after, "--reference", references, code=1)["checks"][0]["result"] == "miss"
    assert (
        "no case in common"
        in in_process("compare", after, imported(tmp_path, "other", recent.vllm(32))).stderr
    )


def test_times_to_train_are_compared_whether_or_not_a_throughput_was_logged(tmp_path):
    before, after = (
        imported(tmp_path, "a", recent.mllog()),
        imported(tmp_path, "b", recent.mllog(seconds=300, rates=())),
    )
    [found] = comparisons(before, after, "--metric", "time_to_train_seconds")
    assert found["ratio"]["value"] == pytest.approx(0.5)


def test_a_serving_benchmark_loads_its_server_once_on_a_host_of_many_gpus(tmp_path):
    text = (ROOT / "examples" / "serving.toml").read_text() + DECODE + "[workloads.vae]\n"
    suite = save(tmp_path, text, "suite.toml")
    cases = plan_setup(platform(gpus=4), suite=str(suite)).cases
    assert [case.axes.copies for case in cases] == [1, 1, 4, 4]
    cases = plan_setup(platform(gpus=4), suite=str(suite), ranks=[2]).cases
    assert ["whole load" in str(case.unsupported) for case in cases] == [True, True, False, False]


def test_a_reference_for_a_served_model_must_name_its_load(tmp_path):
    run = imported(tmp_path, "run", recent.vllm(8))
    [case] = read_json("report", run)["cases"]
    references = in_process("reference", run).stdout
    assert in_process("check", run, "--reference", save(tmp_path, references, "a.toml")).returncode == 0
    by_model = save(tmp_path, references.replace(case["id"], "org/M"), "b.toml")
    assert read_json("check", run, "--reference", by_model, code=1)["checks"][0]["result"] == "error"


def test_no_metric_of_a_log_is_compared_between_training_and_inference(tmp_path):
    serving, training = (imported(tmp_path, name, recent.vllm(8)) for name in ("serving", "training"))
    manifest = training / "manifest.json"
    manifest.write_text(re.sub(r'("is_inference": ?)true', r"\1false", manifest.read_text()))
    refusal = in_process("compare", training, serving, "--metric", "ttft_seconds_p50").stderr
    assert "only the second is inference" in refusal


def test_logs_whose_global_batch_follows_the_ranks_make_a_weak_scaling_series(tmp_path):
    def log(ranks, global_batch):
        iterations = recent.megatron_iterations().replace("size:     8", f"size: {global_batch}")
        return recent.megatron_arguments(world_size=ranks) + iterations

    for name, global_batch, efficiency in (("weak", 16, 1), ("strong", 8, 0.5)):
        run = imported(tmp_path, name, log(2, 8) + log(4, global_batch), "--workload", "gpt")
        [series] = read_json("report", run)["scaling"]
        assert (series["mode"], series["points"][1]["efficiency"]["value"]) == (name, efficiency)


def test_the_bus_bandwidth_of_a_command_has_no_scaling_efficiency(tmp_path):
    def series(format_name):
        suite = save(
            tmp_path,
            f"[workloads.vae]\n[workloads.it]\ncommand = 'true'\nformat = '{format_name}'\n",
            "suite.toml",
        )
        cases = plan_setup(suite=str(suite), ranks=[2, 4], device="cpu").cases[2:]
        results = dict(zip((case.id for case in cases), measured, strict=True))
        return find_scaling(cases, results)

    write_run(tmp_path / "run", lambda *_: 100.0, workloads=["lenet"], ranks=[2, 4], device="cpu")
    measured = make_report(read_run(tmp_path / "run")).cases
    assert (len(series("torchtitan")), series("nccl-tests")) == (1, [])


def test_list_gives_a_command_of_inference_no_weight():
    listed = read_json("list", "--suite", ROOT / "examples" / "serving.toml")["workloads"][0]
    assert (listed["name"], listed["weight"], listed["unit"]) == ("one_user", 0, "tokens/s (inference)")


def test_compare_lists_the_load_of_a_command_where_it_changed(run, tmp_path):
    other = shutil.copytree(run[0], tmp_path / "other")
    [observation] = other.glob("trials/one_user*/001/observation.json")
    observation.write_text(observation.read_text().replace("8 at once", "9 at once"))
    found = {one["workload"]: one["differences"] for one in comparisons(run[0], other)}
    assert ([change["what"] for change in found["one_user"]], found["many_users"]) == (["setting"], [])
