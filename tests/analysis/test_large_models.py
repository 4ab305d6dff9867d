from dataclasses import replace

import pytest
from commands import in_process, read_json
from llm_runs import gpus, measurements, plan_cases, write_run

from trainmark.analysis.procurement.compliance import find_departures
from trainmark.analysis.report import make_report
from trainmark.analysis.verification import first_failure, verify
from trainmark.present.report import REPORT
from trainmark.present.sections.node_health import cases_table
from trainmark.present.sections.scaling import _overview

EVERY_KIND = {"workloads": "moe30b", "layers": 4, "tp": 2, "pp": 2, "ep": 2}


def failure(change=lambda counts: counts, **options):
    """Return why a trial fails whose counted steps are changed on every rank."""
    (case,) = plan_cases(**options)
    ranks = [
        replace(rank, arithmetic=[rank.arithmetic[0], change(rank.arithmetic[1])])
        for rank in measurements(case, [1] * case.axes.ranks)
    ]
    return first_failure(verify(case, "cuda", ranks))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_honest_ranks_pass_although_their_shares_differ(precision):
    assert failure(precision=precision, **EVERY_KIND) is None


@pytest.mark.parametrize(("factor", "passes"), [(0.98, False), (0.995, True), (1.02, False)])
def test_the_flops_must_be_the_models(factor, passes):
    reason = failure(lambda step: replace(step, by_precision={"bf16": step.by_precision["bf16"] * factor}))
    assert reason is None if passes else "where the model needs 57,9" in reason


def test_a_token_that_is_counted_by_both_ranks_of_a_replica_fails():
    (case,) = plan_cases(tp=2)
    ranks = measurements(case, [1] * 8)
    twice = [replace(rank, window=replace(rank.window, items=2 * rank.window.items)) for rank in ranks]
    assert "the ranks counted" in first_failure(verify(case, "cuda", twice))


def test_fp8_must_cover_its_layers_and_bf16_the_rest():
    def moved(source, target, share):
        def change(step):
            flops = {target: 0, **step.by_precision}
            amount = round(share * flops[source])
            flops.update({source: flops[source] - amount, target: flops[target] + amount})
            return replace(step, by_precision=flops)

        return failure(change, precision="fp8")

    assert "the layers that it applies to" in moved("fp8", "bf16", 0.02)
    assert "the layers that it applies to" in moved("bf16", "fp8", 0.2)
    assert "only 80% of the arithmetic outside" in moved("bf16", "fp32", 0.2)


@pytest.mark.parametrize(
    ("kind", "sent", "message"),
    [
        *(
            (kind, 0, f"has {kind} parallelism of degree 2")
            for kind in ("data", "tensor", "pipeline", "expert")
        ),
        ("data", 4, "summing their gradients"),
    ],
)
def test_each_kind_of_parallelism_must_send_bytes(kind, sent, message):
    def change(step):
        return replace(step, sent_by_parallelism={**step.sent_by_parallelism, kind: sent})

    assert message in failure(change, **EVERY_KIND)


def test_the_report_counts_flops_over_a_pipeline_and_withholds_mfu_in_fp8(tmp_path, monkeypatch):
    folder = write_run(monkeypatch, tmp_path / "run", 7034, workloads="llama8b", pp=4, precision="bf16,fp8")
    bf16, fp8 = read_json("report", folder.path)["cases"]
    # torchtitan logs 41.19% of an H100 for this model at this rate.
    assert bf16["efficiency"]["flops_per_item"] == pytest.approx(57.91e9, rel=1e-3)
    assert bf16["efficiency"]["mfu"]["value"] == pytest.approx(0.4119, rel=1e-3)
    assert bf16["layout"]["rate_per_device"]["value"] == pytest.approx(7034)
    assert bf16["layout"]["bytes_by_parallelism"]["pipeline"] == 4 * 8_030_261_248
    assert bf16["communication"]["sending_seconds"] is None
    assert (fp8["efficiency"]["mfu"], "mfu" in fp8["metrics"]) == (None, False)
    assert "run in fp8 and the rest in bf16" in fp8["efficiency"]["mfu_reason"]


def test_the_report_shows_the_layouts_and_what_else_differs(tmp_path, monkeypatch):
    options = {
        "workloads": "moe30b",
        "layers": 4,
        "tp": "1,2",
        "ep": 2,
        "recompute": "full",
        "micro_batch": 1,
    }
    report = make_report(write_run(monkeypatch, tmp_path / "run", **options).read())
    (comparison,) = report.comparisons
    assert (comparison.axis, comparison.paired) == ("tp", True)
    for format_name in ("text", "md", "html"):
        text = " ".join(REPORT.render(report, format_name).split())
        for expected in (
            "shard 4 against 8",
            "4 layers instead of 48",
            "estimated GiB",
            "1.250",
            "tensor MB",
        ):
            assert expected in text
    header = REPORT.render(report, "csv").splitlines()[0]
    assert ",mfu,micro_batch,tp,pp,ep,shard,sequence,recompute,layers" in header


def test_the_suites_score_is_tokens_for_each_device(tmp_path, monkeypatch):
    folder = write_run(monkeypatch, tmp_path / "run", machine=gpus(gib=4000), suite="llm")
    assert "Score at max: 5,000 tokens/s for each device." in in_process("report", folder.path).stdout
    assert read_json("report", folder.path)["score"]["modified"] is False


def test_runs_whose_layouts_were_chosen_differently_are_compared_case_by_case(tmp_path, monkeypatch):
    suite = tmp_path / "suite.toml"
    suite.write_text("[workloads]\nllama8b = 1\n")
    first, second = (
        write_run(
            monkeypatch, tmp_path / f"run{gib}", machine=gpus(gib=gib), suite=str(suite), precision="bf16,fp8"
        )
        for gib in (32, 800)
    )
    compared = read_json("compare", first.path, second.path)
    assert [case["ratio"]["value"] for case in compared["comparisons"]] == pytest.approx([1, 1])
    assert compared["comparisons"][0]["baseline_case"] != compared["comparisons"][0]["other_case"]
    assert compared["score"]["modified"] is False


def test_each_layout_has_its_own_row_of_rates_across_hosts(tmp_path, monkeypatch):
    options = {"workloads": "llama8b", "hosts": "n[1-2]", "each_host": True, "tp": "2,4", "batch": 1}
    rows = cases_table(make_report(write_run(monkeypatch, tmp_path / "run", **options).read())).rows
    assert [("tp 2" in row[0], "tp 4" in row[0], row[1]) for row in rows] == [
        (True, False, "2 of 2"),
        (False, True, "2 of 2"),
    ]


def test_a_degree_that_only_one_model_takes_keeps_its_cases_apart(tmp_path, monkeypatch):
    options = {"workloads": "llama8b,moe30b", "layers": 4, "ep": "2,4", "batch": 1}
    report = make_report(write_run(monkeypatch, tmp_path / "run", **options).read())
    assert [row[0] for row in _overview(report).rows] == ["llama8b", "moe30b", "moe30b"]


def test_a_bid_on_several_hosts_follows_its_plan(tmp_path, monkeypatch):
    run = write_run(monkeypatch, tmp_path / "run", workloads="llama8b", hosts="n[1-4]", pp=16).read()
    manifest, worker = run.manifest, run.manifest.digests["worker"]
    departures = find_departures(manifest.plan, manifest.suite, run, worker, worker)
    assert [departure for departure in departures if "window" not in departure] == []
