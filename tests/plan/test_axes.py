import dataclasses
import shlex
import subprocess
import sys

import pytest
from runs import plan_setup

from trainmark.analysis import external
from trainmark.launch.trials.specs import make_spec
from trainmark.plan import cases, expansion
from trainmark.plan.axes import AXES, TABLE
from trainmark.plan.cases import NOT_OURS, UNSTATED, Axes, case_id
from trainmark.plan.options.layering import make_plan
from trainmark.plan.options.plan import Plan
from trainmark.plan.repro_command import command_for
from trainmark.web.form import Form
from trainmark.worker.protocol import Spec

USUAL = Axes("full", 32, "fp32")
UNUSUAL = Axes(
    "tiny", 8, "bf16", ranks=2, copies=3, data="photos", loader="stock", cold=True, strategy="ddp:0.5",
    link_rate="2.5gbit", framework="tensorflow:xla", cudnn="off", stack="new", tuning="plain",
    global_batch=16, host="n1", partition="gpu", micro_batch=4,
)  # fmt: skip


def test_the_typed_records_match_the_table():
    defaults = vars(Axes("", 0, ""))
    for name in ("largest_batch", "tool", "device_model", "setting"):  # of `batch`, and of imported logs
        del defaults[name]
    assert defaults == {axis.name: axis.default for axis in TABLE}

    lists = {name for name, field in Plan.model_fields.items() if field.default == []}
    assert lists - {"workloads", "script", "items_per_step", "skip", "hosts"} == set(AXES)

    spec_defaults = {field.name: field.default for field in dataclasses.fields(Spec)}
    passed = {axis.name: axis for axis in TABLE if axis.to_spec}
    assert spec_defaults.keys() & defaults.keys() == {*passed, "data", "strategy", "micro_batch"}
    for name, axis in passed.items():
        assert spec_defaults[name] in (dataclasses.MISSING, axis.to_spec(axis.default)), name


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        (USUAL, "vae-full-b32-fp32-r1"),
        (dataclasses.replace(USUAL, largest_batch=True), "vae-full-bmax-fp32-r1"),
        (Axes("full", 0, "", **NOT_OURS), "vae-full-r1"),
        (UNSTATED, "vae-r0-stack._e3b0c4"),
        (
            UNUSUAL,
            "vae-tiny-b8-bf16-r2-x3-data.photos-loader.stock-cold-ddp.0.5-link.2.5gbit-tensorflow.xla"
            "-nocudnn-plain-g16-m4-stack.new-host.n1-partition.gpu",
        ),
    ],
)
def test_case_ids_are_those_of_stored_runs(axes, expected):
    assert case_id("vae", axes) == expected


def test_every_offered_value_has_an_id_of_its_own_and_is_accepted():
    ids = [case_id("vae", USUAL)]
    for name, axis in AXES.items():
        for value in set(axis.choices) - {axis.default}:
            assert [*map(str, make_plan({name: value, "ranks": 2}).values_of(name))] == [value]
            ids.append(case_id("vae", dataclasses.replace(USUAL, **{name: value})))
    assert len(set(ids)) == len(ids) > 1


def test_cases_that_would_share_a_folder_are_refused(monkeypatch):
    monkeypatch.setattr(cases, "TABLE", [axis for axis in TABLE if axis.name != "tuning"])
    monkeypatch.setattr(expansion, "case_id", case_id.__wrapped__)  # or its cache would keep the wrong ids
    with pytest.raises(RuntimeError, match="Two cases have the id vae-"):
        plan_setup(workloads="vae", tuning="tuned,plain")


def test_a_value_reaches_the_worker_and_the_repeat_command():
    options = {"workloads": "vae", "tuning": "tuned,plain"}
    setup = plan_setup(**options)
    assert [make_spec(case, setup, 0, None).tuning for case in setup.cases] == ["tuned", "plain"]
    commands = [shlex.split(command_for(case, make_plan(options), "cpu")) for case in setup.cases]
    assert ["--tuning=plain" in words for words in commands] == [False, True]
    assert [case.modified for case in setup.cases] == [[], ["tuning"]]


def test_the_form_offers_every_axis_and_warns_of_those_that_need_pytorch():
    form = Form(None, [])
    assert set(AXES) <= {field.name for field in form.fields}
    assert form.arguments({"cudnn": ["on", "off"]}) == ["--cudnn=on", "--cudnn=off"]
    warnings = form.warnings({"framework": ["jax"], "cudnn": ["off"]})
    assert "In jax, cuDNN off needs Framework torch." in warnings


def test_an_external_command_is_said_to_ignore_the_loader(tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text('[workloads.theirs]\ncommand = "echo 5"\nrate = "(\\\\d+)"\n')
    options = {"suite": str(suite), "workloads": "theirs,vae", "loader": "stock"}
    case = plan_setup(**options).cases[0]
    assert "without --loader." in dict(external.findings(case, [], make_plan(options)))["ignored"]


def test_the_command_line_starts_without_pydantic_or_the_worker():
    code = "import sys, trainmark.cli.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"pydantic", "trainmark.worker"} & set(loaded.split()) == set()
