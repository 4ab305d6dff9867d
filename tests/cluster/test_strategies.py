import pytest
from commands import TINY, distances_from_ddp, run_json

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("ranks", [2, 3])
def test_horovod_and_priority_reach_ddps_weights_in_the_old_stack(stacks, ranks):
    names = ["horovod", "layerwise", "priority:0.001"]
    found = distances_from_ddp(ranks, *names, python=stacks / "old" / "bin" / "python")
    for name in names:
        scenarios = ("sgd", "adam", "clip_norm", "clip_value", "unused")
        assert max(found[f"{name} {scenario}"] for scenario in scenarios) < 1e-4
        assert found[f"{name} dropped"] > 1e-2
    for link in ("fast", "slow"):
        for scenario in ("sgd", "adam", "clip_norm", "clip_value", "accumulation"):
            trained = found["embeddings"][f"{link} {scenario}"]
            assert (trained["distance"] < 1e-5, len(trained["tables_by_rows"])) == (True, 5)


def site(folder, stacks):
    (folder / "site.toml").write_text(f'[stacks.old]\npython = "{stacks}/old/bin/python"\n')
    return ["--site", folder / "site.toml", "--stack", "old"]


def test_horovod_runs_over_a_shaped_link_and_fsdp_says_that_the_stack_is_too_old(tmp_path, stacks):
    options = ["--strategy", "horovod,priority,fsdp", "--link-rate", "none,100mbit"]
    options += ["--out", tmp_path / "run"]
    report = run_json(
        "run", "lenet", *TINY, "--quick", "--ranks", 2, *site(tmp_path, stacks), *options, code=1
    )
    assert [case["status"] for case in report["cases"]] == ["ok", "ok", "unsupported"] * 2
    assert report["cases"][3]["evidence"]["link"]["result"] == "passed"


def test_strategies_run_across_hosts(bed, stacks):
    folder = bed.folder / "home" / "strategies"
    folder.mkdir()
    options = ["--hosts", "n[1-3]", "--ranks", 3, "--quick"]
    new = bed.json("run", "lenet", *TINY, *options, "--strategy", "priority,fsdp", "--out", folder / "new")
    old = bed.json(
        "run",
        "lenet",
        *TINY,
        *options,
        *site(folder, stacks),
        "--strategy",
        "horovod",
        "--out",
        folder / "old",
    )
    assert [case["hosts"] for case in (*new["cases"], *old["cases"])] == [["n1", "n2", "n3"]] * 3


def test_four_hosts_send_rows_and_learn_as_under_ddp(bed, folder):
    options = [
        "--hosts",
        "n[1-4]",
        "--ranks",
        4,
        "--size",
        "small",
        "--batch",
        64,
        "--steps",
        8,
        "--rounds",
        1,
    ]
    report = bed.json("run", "recom", *options, "--strategy", "ddp,priority:0.5", "--out", folder / "run")
    ddp, rows = report["cases"]
    assert rows["losses"][0]["loss"]["value"] == pytest.approx(ddp["losses"][0]["loss"]["value"], rel=1e-5)
    assert rows["communication"]["bytes_per_step"] < ddp["communication"]["bytes_per_step"] / 4


def test_gpt_is_sharded_across_hosts_and_learns_as_under_ddp(bed, folder):
    options = ["--hosts", "n1,n2", "--ranks", 2, "--strategy", "ddp,fsdp:0.01", "--steps", 6, "--rounds", 1]
    report = bed.json("run", "gpt", "lora", *TINY, *options, "--out", folder / "run")
    for replicated, sharded in (report["cases"][:2], report["cases"][2:]):
        assert (sharded["hosts"], sharded["evidence"]["strategy"]["model"]["blocks"]) == (["n1", "n2"], 3)
        assert sharded["losses"][0]["loss"]["value"] == pytest.approx(
            replicated["losses"][0]["loss"]["value"], rel=1e-4
        )
