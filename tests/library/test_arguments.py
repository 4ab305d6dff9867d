import inspect
from pathlib import Path

import numpy
import pytest
from runs import write_run

import trainmark
from trainmark.cli.measuring import execution
from trainmark.library.arguments import with_keywords
from trainmark.plan.options.plan import Plan


class PlannedError(Exception):
    pass


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plan_of(monkeypatch):
    """Returns the plan that `run` would begin."""

    def begin(plan, out):
        raise PlannedError(plan)

    def plan_of(*workloads, **keywords):
        with pytest.raises(PlannedError) as planned:
            trainmark.run(*workloads, **keywords)
        return planned.value.args[0]

    monkeypatch.setattr(execution, "begin", begin)
    return plan_of


def test_the_keywords_are_the_plans_fields():
    keywords = set(inspect.signature(trainmark.run).parameters)
    of_other_commands, own = {"synthetic", "twins"}, {"plan", "resume", "retry_failed", "trust", "progress"}
    assert keywords - own == set(Plan.model_fields) - of_other_commands


def test_no_keyword_overrides_a_plan_file_unless_it_is_given(plan_of):
    assert plan_of().given() == {"site": None}


def test_an_axis_takes_a_value_or_any_ordered_collection(plan_of, tmp_path):
    (tmp_path / "mine.py").touch()
    plan = plan_of(
        (Path("mine.py"), "wlm"),
        batch=2 ** numpy.arange(3, 5),
        ranks=range(1, 3),
        precision="bf16",
        tuning=(name for name in ("tuned", "plain")),
        cudnn=[True, False],
        rounds=numpy.int64(6),
        skip=[],
    )
    assert plan.workloads == [str(tmp_path / "mine.py"), "wlm"]
    assert (plan.batch, plan.ranks, plan.precision, plan.rounds) == ([8, 16], [1, 2], ["bf16"], 6)
    assert (plan.tuning, plan.cudnn) == (["tuned", "plain"], ["on", "off"])


def test_zero_and_false_override_a_plan_file(plan_of):
    Path("plan.toml").write_text("seed = 7\nprofile = true\nrounds = 12")
    plan = plan_of(plan="plan.toml", seed=0, profile=False)
    assert (plan.seed, plan.profile, plan.rounds) == (0, False, 12)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision": ["fp32", "bf61"]}, "`precision`: unknown value 'bf61'. Did you mean 'bf16'?"),
        ({"rounds": 0}, "`rounds`: it should be greater than or equal to 1, not 0."),
        ({"rounds": True}, "`rounds`: a number is needed"),
        ({"seconds": float("nan")}, "`seconds`: it should be a finite number"),
        ({"seconds": 1, "steps": 2}, "`seconds` and `steps` both set the length of a window."),
        ({"link_rate": "1gbit"}, "`link_rate` shapes the links between ranks"),
        ({"link_rate": "1gbit"}, "Add `ranks=2`."),
        ({"batch": "max", "each_host": True}, 'Give a number, not `batch="max"`.'),
        ({"workloads": "checkpoint"}, "Give `scratch=DIR`."),
        ({"skip": "wml"}, "`skip`: 'wml' is not among the workloads."),
        ({"workloads": []}, "`workloads` is empty."),
        ({"workloads": dict}, "Write the workload to a .py file"),
        ({"precision": {"fp32", "bf16"}}, "`precision`: a set has no order"),
        ({"out": 3}, "`out`: a path is needed, not 3."),
        ({"out": ""}, "`out`: a path is needed"),
        ({"plan": "absent.toml"}, "absent.toml"),
        ({"resume": "absent"}, "absent is not a run folder"),
        ({"resume": "absent", "seed": 0}, "`resume` continues a run as it was planned, so it takes no seed."),
        ({"resume": "absent", "trust": "no"}, "`trust`: True or False is needed, not 'no'."),
        ({"retry_failed": True}, "`retry_failed` needs the run to retry. Give it with `resume=RUN`."),
    ],
)
def test_bad_input_raises_names_the_keyword_and_leaves_nothing(tmp_path, capsys, keywords, message):
    with pytest.raises(trainmark.UserError) as raised:
        trainmark.run(**{"workloads": None if "resume" in keywords else "wlm", **keywords})
    assert message in str(raised.value)
    assert "--" not in str(raised.value)
    assert ([*tmp_path.iterdir()], *capsys.readouterr()) == ([], "", "")


def test_a_folder_that_holds_a_run_is_not_overwritten():
    write_run(Path("old"), lambda case, number: 100, workloads=["wlm"], rounds=1)
    with pytest.raises(trainmark.UserError, match=r"Choose another `out`, or continue it with `resume`\."):
        trainmark.run("wlm", out="old")


@pytest.mark.parametrize(
    "message",
    [
        "Try `trainmark report run --out x`.",
        "unknown value '--ranks'.",
        "/data/a--ranks and /data/--ranks do not exist",
        "srun: unrecognized option --cpu-bind",
        "--ranks-per-socket and --ranks=2 are not ours",
    ],
)
def test_commands_values_paths_and_other_programs_flags_keep_their_dashes(message):
    assert with_keywords(message, {"out", "ranks"}) == message
