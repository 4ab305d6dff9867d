import shlex

import pytest
from runs import plan_setup

from trainmark.analysis.compare.paired import pairs
from trainmark.errors import UserError
from trainmark.plan import digests, scripts
from trainmark.plan.files.suite import Suite, load_suite
from trainmark.plan.options.layering import make_plan
from trainmark.plan.options.plan import Plan
from trainmark.plan.repro_command import command_for


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in ("train.py", "gpt.py"):
        (tmp_path / name).write_text("import torch\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_items_of_a_step_follow_each_cases_batch_and_ranks():
    options = {"script": "train.py -b {batch}", "batch": "8,16", "ranks": "1,2"}
    cases = plan_setup(**options, items_per_step="{batch} * 512/{ranks} Tokens").cases
    assert [*map(scripts.items_per_step, cases)] == [4096, 2048, 8192, 4096]
    assert {(case.definition.unit, case.origin, case.axes.precision) for case in cases} == {
        ("tokens", "measured", "")
    }


def test_scripts_get_names_that_no_other_workload_has_and_their_own_counts():
    options = {"script": ["train.py", "train.py --fast", "gpt.py"], "items_per_step": ["1", "2", "1"]}
    cases = plan_setup(**options).cases
    assert [(case.workload, scripts.items_per_step(case)) for case in cases] == [
        ("train", 1),
        ("train_2", 2),
        ("gpt_2", 1),
    ]


@pytest.mark.parametrize("ranks", [{}, {"ranks": 1}])
def test_the_repeat_command_starts_the_script_in_the_same_folder_and_way(folder, ranks):
    options = {"script": "train.py --name 'a b'", "items_per_step": "8 rows", **ranks}
    [case] = plan_setup(**options).cases
    words = shlex.split(command_for(case, make_plan(options), "cpu"))
    assert words[:5] == ["cd", str(folder), "&&", "trainmark", "run"]
    assert words[5:7] == ["--script=train.py --name 'a b'", "--items-per-step=8 rows"]
    assert ("--ranks=1" in words) == bool(ranks)


def test_a_stored_plan_reads_back_and_its_digest_has_the_arguments_but_no_folder(folder, monkeypatch):
    plan = make_plan({"script": "train.py -x"})
    assert Plan.model_validate_json(plan.model_dump_json()).script == plan.script
    (folder / "plan.toml").write_text('script = "train.py -x"')
    monkeypatch.chdir(folder.parent)
    assert make_plan({}, folder / "plan.toml").script == plan.script
    assert digests.plan_digest(make_plan({"script": "train.py -x"})) == digests.plan_digest(plan)
    assert digests.plan_digest(make_plan({"script": "train.py -y"})) != digests.plan_digest(plan)


def test_a_suite_can_weigh_a_script(folder):
    (folder / "suite.toml").write_text('[workloads.mine]\nscript = "train.py -x"\nitems_per_step = 8')
    [case] = plan_setup(suite="suite.toml").cases
    assert (case.weight, case.definition.definition) == (1, str(folder / "train.py"))
    assert scripts.items_per_step(case) == 8
    suite = load_suite("suite.toml")
    assert Suite.model_validate_json(suite.model_dump_json()).model_dump() == suite.model_dump()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('script = "train.py"\nrate = "(.*)"', "times a script itself. Remove `rate`"),
        ('script = "train.py"\ncommand = "ls"', "a `script` or a `command`"),
        ('script = "absent.py"', "absent.py, does not exist"),
        ("items_per_step = 8", "it is for a script"),
    ],
)
def test_a_wrong_entry_is_refused(folder, keys, message):
    (folder / "suite.toml").write_text(f"[workloads.mine]\n{keys}")
    with pytest.raises(UserError, match=message):
        plan_setup(suite="suite.toml")


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("python3 train.py", {}, "leave out python3"),
        ("torchrun --nproc-per-node 2 train.py", {}, "leave out torchrun"),
        ("DEBUG=1 train.py", {}, "Export any variable"),
        ("", {}, "is not a Python file"),
        ("train.py 'a", {}, "is not closed"),
        ("train.py > log", {}, "no shell runs the script"),
        ("absent.py", {}, "absent.py does not exist"),
        ("train.py {batch}", {}, "Give --batch"),
        ("train.py {batch}", {"batch": "max"}, "cannot be searched for"),
        ("train.py {batch}", {"batch": "8,16"}, "differ in size"),
        ("train.py", {"ranks": "1,2"}, "differ in size"),
        ("train.py {batch}", {"batch": "8,16", "items_per_step": 8}, "Write it with {batch}"),
        ("train.py {batch}", {"global_batch": 8, "ranks": "1,2", "items_per_step": 8}, "Write it with"),
        ("train.py", {"batch": 8, "items_per_step": "{batch}"}, "have no {batch}"),
        ("train.py", {"items_per_step": "5/{ranks}", "ranks": 2}, "5/2, which is not a whole number"),
        ("train.py", {"items_per_step": "{length}"}, "not a whole number"),
        ("train.py", {"items_per_step": "0"}, "not a whole number above 0"),
        ("train.py", {"items_per_step": "4,096"}, "is not a count"),
        ("train.py", {"items_per_step": "4 k"}, "Write the number out"),
        ("train.py", {"items_per_step": ["1", "2"]}, "once for each --script"),
        ("train.py", {"precision": "fp32,bf16"}, "has no {precision}"),
        ("train.py", {"tuning": "plain,tuned"}, "is a script, which has its own loop"),
        ("train.py", {"profile": True}, "needs trainmark's own loop"),
        ([], {"items_per_step": 8}, "is for --script"),
    ],
)
def test_what_would_mislead_or_cannot_run_is_refused(script, options, message):
    with pytest.raises(UserError, match=message):
        plan_setup(script=script, **options)


def test_two_scripts_and_the_values_of_a_param_are_paired():
    options = {"param": "passes=1,4", "items_per_step": ["8*{passes} rows", "8 rows"]}
    cases = plan_setup(script=["train.py --accumulate {passes}", "gpt.py"], **options).cases
    assert [*map(scripts.items_per_step, cases)] == [8, 32, 8]
    compared = [(axis, cases.index(first), cases.index(other)) for axis, first, other in pairs(cases)]
    assert compared == [("param.passes", 0, 1), ("workload", 0, 2)]
