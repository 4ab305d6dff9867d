"""Axes of the user's own, from the options to the cases and the words of a command."""

import shlex
from pathlib import Path

import pytest
from commands import in_process, read_json, write_workload
from runs import Answers, plan_setup

from trainmark.errors import UserError
from trainmark.launch.trials.specs import make_command, make_spec
from trainmark.plan.cases import Axes, case_id
from trainmark.plan.files.param_reads import find_reads
from trainmark.plan.options.layering import make_plan
from trainmark.plan.presets import twin_plan
from trainmark.plan.repro_command import command_for
from trainmark.worker.params import Params
from trainmark.worker.protocol import BadInputError, RankPlacement

READS = (
    'def build(self): self.param("width", 16), self.param("lr", 0.1), self.param(name="act", default="relu")'
)


@pytest.fixture
def own(tmp_path):
    return str(write_workload(tmp_path, "own", READS))


@pytest.fixture(autouse=True)
def hosts_that_only_run_commands(monkeypatch):
    monkeypatch.setattr(Answers, "do_without_frameworks", lambda _: None, raising=False)


def write_suite(folder, command, *lines):
    path = folder / "suite.toml"
    path.write_text("\n".join(["[workloads.ours]", f"command = '''{command} '''", "rate = '(.)'", *lines]))
    return str(path)


def commands(**options):
    plan, placements = make_plan(options), [RankPlacement(host="n1")]
    return [make_command(case, plan, placements, "cpu", None).words for case in plan_setup(**options).cases]


@pytest.mark.parametrize(
    ("text", "default", "expected"),
    [
        ("x=64", 1, 64),
        ("x=3e-4", 0.1, 0.0003),
        ("x=1", 0.1, 1.0),
        ("x=False", True, False),
        ("x=on", False, True),
        ("x=007", "a", "007"),
        ("x=a=b c", None, "a=b c"),
        ("y=1", 5, 5),
        ("", None, None),
    ],
)
def test_a_value_has_the_type_of_its_default(text, default, expected):
    value = Params(text).read("x", default)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "default"), [("x=0.5", 1), ("x=nan", 0.1), ("x=maybe", True), ("x=1", (1, 2)), ("", [1])]
)
def test_a_value_is_never_rounded_or_guessed(text, default):
    with pytest.raises(BadInputError, match="param x"):
        Params(text).read("x", default)


def test_every_combination_is_a_case_that_reaches_the_worker_and_can_be_repeated(own):
    options = {"workloads": own, "param": ["width=8,32", "act=leaky relu", "lr=1e-3", "lr=0.5"]}
    setup = plan_setup(**options)
    assert [case.varied for case in setup.cases] == [
        {"param.width": width, "param.lr": lr} for width in ("8", "32") for lr in ("1e-3", "0.5")
    ]
    assert setup.cases[0].id.endswith("-param.lr.1e-3-param.width.8")
    assert make_spec(setup.cases[3], setup, 0, None).params == "act=leaky relu,lr=0.5,width=32"
    words = shlex.split(command_for(setup.cases[3], make_plan(options), "cpu"))
    repeated = [word.removeprefix("--param=") for word in words if word.startswith("--param=")]
    assert [case.id for case in plan_setup(workloads=own, param=repeated).cases] == [setup.cases[3].id]


def test_different_values_have_different_ids_that_can_name_a_folder():
    texts = ["a=b", "a=B", "A=b", "a=b.c", "a=b:c", "a=b,c=d", "a=b-param.c.d", "a=../x", "a=-1", "a=1"]
    texts += [",".join(f"name{n}={last}" for n in range(50)) for last in "12"]
    ids = [case_id("own", Axes("tiny", 8, "fp32", params=text)) for text in texts]
    assert len({name.lower() for name in ids}) == len(texts)
    assert all(Path(name).name == name and len(name) < 120 for name in ids)


def test_the_command_line_replaces_only_the_names_that_it_gives(tmp_path):
    (plan := tmp_path / "plan.toml").write_text("[param]\nwidth = [8, 16]\nbias = true\nlr = '1, 2'\n")
    assert make_plan({"param": ["width=4"]}, plan).param == {
        "width": ["4"],
        "bias": ["true"],
        "lr": ["1", "2"],
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("width", "is not NAME=VALUE"),
        ("width=", "needs a value"),
        ("width=1,lr=2", "Give lr as a param of its own"),
        ("width=1,000", "without its comma"),
        ("2x=1", "is not a name"),
        ("batch=1,2", "Give --batch"),
        ("python=a", "the stack's interpreter"),
        ("widht=1,2", "reads the param widht. Did you mean 'width'"),
        ("width=8,1.5", "must be a whole number like its default, 16, and '1.5' is not"),
        ("lr=0.1,0.10", "reads lr=0.1 and lr=0.10 as the same value"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(own, given, message):
    with pytest.raises(UserError, match=message):
        plan_setup(workloads=own, param=[given])


def test_a_job_is_checked_and_counted_on_the_login_node(own):
    job = ["submit", own, "--scheduler", "slurm", "--dry-run", "--param"]
    cases = read_json(*job, "width=8,32")["jobs"][0]["cases"]
    assert [case["varied"] for case in cases] == [{"param.width": "8"}, {"param.width": "32"}]
    refused = in_process(*job, "depth=1")
    assert (refused.returncode, "reads the param depth" in refused.stderr) == (2, True)


def test_a_selftest_takes_one_value(own):
    assert twin_plan({"workloads": own, "param": ["width=8"]}).param == {"width": ["8"]}
    with pytest.raises(UserError, match=r"one value of param\.width"):
        twin_plan({"workloads": own, "param": ["width=8,16"]})


def test_a_workload_that_does_not_read_it_runs_once_and_counts_in_every_score(own, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text('[workloads.vae]\n[workloads.own]\nworkload = "own.py"\nparam = { width = 8, lr = 1 }\n')
    setup = plan_setup(suite=str(suite), param=["width=8,32"])
    assert [(case.axes.params, case.modified) for case in setup.cases] == [
        ("", []),
        ("lr=1,width=8", []),
        ("lr=1,width=32", ["params"]),
    ]
    vae, narrow, wide = (case.id for case in setup.cases)
    assert [(scoring.axes, scoring.cases) for scoring in setup.scorings] == [
        ({"param.width": "8"}, [vae, narrow]),
        ({"param.width": "32"}, [vae, wide]),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("param.width = 8", "gives vae the param width, which it does not read"),
        ("param.a = [1, 2]", "one value"),
    ],
)
def test_a_suite_cannot_give_what_would_have_no_effect(tmp_path, line, message):
    (suite := tmp_path / "suite.toml").write_text(f"[workloads.vae]\n{line}\n")
    with pytest.raises(UserError, match=message):
        plan_setup(suite=str(suite))


def test_names_are_found_in_local_modules(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "__init__.py").write_text("from . import base")
    (tmp_path / "parts" / "base.py").write_text("class A(api.Workload):\n x = lambda w: w.param('deep', 2)")
    (path := tmp_path / "own.py").write_text("import parts, torch\n# self.param('comment', 1)")
    reads = find_reads(str(path))
    assert (reads.defaults, reads.may_read("comment")) == ({"deep": [2]}, False)


@pytest.mark.parametrize(
    "source",
    [
        "class A(Workload):\n def build(self): self.param(NAME, 1)",
        "class A(Workload):\n def build(self): get = self.param",
        "from installed import Base\nclass A(Base): pass",
        "class A(Workload",
    ],
)
def test_a_file_whose_source_does_not_show_its_names_is_not_refused(tmp_path, source):
    (path := tmp_path / "own.py").write_text(source)
    assert find_reads(str(path)).may_read("anything")


def test_a_command_gets_values_and_mapped_words_and_keeps_other_braces(tmp_path):
    suite = write_suite(
        tmp_path,
        """t --tag={tag} {precision} {tp} "go {precision} {mode}" {mode} '{print}' ${tag} {data} {python}""",
        "param = { tag = 'a b', mode = 'fast' }",
        "map.precision = { fp32 = '', bf16 = '--bf16' }",
        """map.mode = { fast = "--mode 'very fast'" }""",
    )
    rest = ["--mode", "very fast", "{print}", "${tag}", "{data}", "{python}"]
    assert commands(suite=suite, precision="fp32,bf16", param=["tp=4"]) == [
        ["t", "--tag=a b", "4", "go  --mode 'very fast'", *rest],
        ["t", "--tag=a b", "--bf16", "4", "go --bf16 --mode 'very fast'", *rest],
    ]


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("map.precision = { fp32 = '', tf32 = '' }", {"precision": "fp32,tf32"}, "would both run `t '{x}'`"),
        ("map.x = { a = '-v', b = '-v' }", {"param": ["x=a,b"]}, "would both run `t fp32 -v`"),
        ("map.precision = { fp32 = '' }", {"precision": "bf16"}, "no words for bf16, only for fp32"),
        ("map.x = { a = '' }", {}, "needs a value for {x}. Give --param x=a"),
        ("map.y = { a = '' }", {}, "line 4.*the command has no {y}"),
        ("map.x = { a = '--n {batch}' }", {}, "{batch} is not filled in here"),
        ("", {"param": ["y=1"]}, "reads the param y"),
    ],
)
def test_a_command_that_would_not_get_its_values_is_refused(tmp_path, line, options, message):
    with pytest.raises(UserError, match=message):
        plan_setup(suite=write_suite(tmp_path, "t {precision} {x}", line), **options)


def test_a_device_without_words_is_unsupported(tmp_path):
    [case] = plan_setup(suite=write_suite(tmp_path, "t {device}", "map.device = { cuda = '--gpu' }")).cases
    assert case.unsupported == "its `map.device` has no words for cpu, only for cuda"


def test_a_script_in_a_map_is_digested(tmp_path):
    suite, digests = write_suite(tmp_path, "python {x}", "map.x = { a = 'a.py' }", "param.x = 'a'"), set()
    for text in ("1", "2"):
        (tmp_path / "a.py").write_text(text)
        digests.add(plan_setup(suite=suite).cases[0].definition.digest)
    assert len(digests) == 2
