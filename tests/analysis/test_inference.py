"""Inference is marked as such, and is never compared with training or scored with it."""

import csv
import io
import json

import pytest
from commands import by_workload, in_process, read_json, write_workload
from runs import Answers, plan_setup, platform, write_run

from trainmark.errors import UserError
from trainmark.worker.protocol import Description

RATES = {"lenet": 100.0, "vae": 400.0, "mine": 1e6}
OPTIONS = {"size": "tiny", "device": "cpu", "rounds": 6}


def outcome(case, number):
    return RATES.get(case.workload, 50.0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One suite, with a file that trains and then does not, and lenet alone in both ways."""
    folder = tmp_path_factory.mktemp("runs")
    write_workload(folder, "mine")
    suite = folder / "suite.toml"
    suite.write_text('[workloads]\nlenet = 1\nvae = 1\n[workloads.mine]\nworkload = "mine.py"\nweight = 5\n')
    write_run(folder / "trains", outcome, suite=str(suite), **OPTIONS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Answers, "describe", lambda self, path: Description(trains=False))
        for name in ("mixed", "mixed_again"):
            write_run(folder / name, outcome, suite=str(suite), **OPTIONS)
    write_run(folder / "lenet", outcome, workloads=["lenet"], **OPTIONS)
    for name in ("forward", "forward_again"):
        write_run(folder / name, outcome, workloads=["lenet"], forward_only=True, **OPTIONS)
    return folder


def test_a_suites_score_is_that_of_its_training_alone(runs):
    for weights in ([], ["--suite", runs / "suite.toml"]):
        report = read_json("report", runs / "mixed", *weights)
        assert report["score"]["value"] == pytest.approx((100 * 400) ** 0.5)
        assert by_workload(report)["mine"]["weight"] == 0
    assert read_json("report", runs / "forward")["scores"] == []


@pytest.mark.parametrize("format_name", ["text", "md", "html"])
def test_every_document_marks_it(runs, format_name):
    marked, unmarked = (
        in_process("report", runs / name, "--format", format_name).stdout for name in ("mixed", "trains")
    )
    assert "never compared with training: mine." in marked
    assert "ok, inference" in marked
    assert "inference" not in unmarked.lower()


def test_the_csv_marks_it(runs):
    rows = csv.DictReader(io.StringIO(in_process("report", runs / "mixed", "--format", "csv").stdout))
    assert [row["workload"] for row in rows if row["inference"] == "True"] == ["mine"]


@pytest.mark.parametrize(
    ("first", "second", "workload"), [("trains", "mixed", "mine"), ("lenet", "forward", "lenet")]
)
def test_compare_gives_no_ratio_between_training_and_inference(runs, first, second, workload):
    compared = read_json("compare", runs / first, runs / second)
    [pair] = [pair for pair in compared["comparisons"] if pair["workload"] == workload]
    assert (pair["ratio"], pair["reason"]) == (None, "only the second is inference, so they are not compared")
    assert compared["score"] is None


def test_compare_marks_a_ratio_of_inference(runs):
    compared = read_json("compare", runs / "mixed", runs / "mixed_again")
    assert [pair["inference"] for pair in compared["comparisons"]] == [False, False, True]
    assert [pair["ratio"]["value"] for pair in compared["comparisons"]] == [1, 1, 1]


def test_a_reference_of_one_kind_does_not_check_the_other(runs, tmp_path):
    def results(made_from, checked, code):
        path = tmp_path / f"{made_from}.toml"
        path.write_text(in_process("reference", runs / made_from).stdout)
        checks = read_json("check", runs / checked, "--reference", path, code=code)["checks"]
        return [check["result"] for check in checks if check["case"].startswith("mine")]

    assert results("mixed", "mixed_again", 0) == ["pass"]
    assert results("trains", "mixed", 1) == results("mixed", "trains", 1) == ["error"]


def test_a_history_has_a_series_for_each_kind(runs):
    history = read_json("history", runs)
    found = {
        series["unit"]: len(series["points"]) for series in history["series"] if "mine" in series["case"]
    }
    assert found == {"items/s": 1, "items/s (inference)": 2}


def test_a_tender_ranks_inference_only_by_name_and_refuses_it_for_training(runs, tmp_path):
    plan = tmp_path / "plan.toml"
    training = 'workloads = ["lenet"]\nsize = "tiny"\ndevice = "cpu"\nrounds = 6\n'
    plan.write_text(training + "forward_only = true\n")
    bids = ["compare", runs / "forward", runs / "forward_again", "--plan", plan]
    assert "only inference, which has no score" in in_process(*bids).stderr
    ranked = read_json(*bids, "--rank-by", "lenet")["bids"]
    assert [bid["case"]["unit"] for bid in ranked] == ["images/s (inference)"] * 2
    plan.write_text(training)
    assert all("forward_only is True" in bid["departures"][0] for bid in read_json(*bids, code=1)["bids"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workloads": ["lenet", "vae"]}, "cannot run vae. .* Name only those."),
        ({"suite": "modern"}, "add --skip gnn"),
        ({"workloads": ["lenet"], "strategy": "fsdp", "ranks": 2}, "--strategy is for training"),
        ({"workloads": ["llama8b"], "tp": 2}, "--tp is for training"),
        ({"workloads": ["lenet"], "micro_batch": 2}, "--micro-batch is for training"),
        ({"workloads": ["lenet"], "epochs": 1}, "reaches no accuracy"),
    ],
)
def test_forward_only_refuses_what_it_cannot_do(options, words):
    with pytest.raises(UserError, match=words):
        plan_setup(forward_only=True, **options)


def test_forward_only_refuses_a_file_that_trains(tmp_path):
    with pytest.raises(UserError, match="set `trains = False`"):
        plan_setup(forward_only=True, workloads=[str(write_workload(tmp_path, "mine"))])


def test_cases_that_inference_cannot_run_say_why():
    options = {"forward_only": True, "size": "full", "precision": "bf16"}
    cases = plan_setup(platform(), workloads=["llama8b", "llama70b"], tuning="tuned,max", **options).cases
    assert cases[0].unsupported is None
    assert "training losses" in cases[1].unsupported
    assert "weights alone take 131.4 GiB" in cases[2].unsupported  # 70.55 billion weights of two bytes


def test_a_slow_host_is_found_by_inference_alone(tmp_path):
    def by_host(case, number):
        return (50.0 if case.axes.host == "n3" else 100.0) + number / 10

    options = {"workloads": ["lenet"], "forward_only": True, "each_host": True, "hosts": "n[1-6]"}
    write_run(tmp_path / "run", by_host, **options, **OPTIONS)
    done = in_process("report", tmp_path / "run", "--format", "json")
    assert json.loads(done.stdout)["fleet"]["bad_hosts"] == "n3"
