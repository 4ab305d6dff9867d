import dataclasses
import html.parser
import io
import pickle
import sys
from xml.etree import ElementTree

import pandas
import pytest
from commands import in_process, read_json
from runs import write_run

import trainmark
from trainmark.present.formats import as_plain

MARKUP = "<img src=x onerror=alert(1)> $a$ &amp;"
PLAN = {"workloads": ["wlm"], "batch": [4, 8], "rounds": 6}


def rate(case, number):
    return 25 * case.axes.batch + number


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    write_run(root / "before", rate, **PLAN)
    write_run(root / MARKUP, lambda case, number: 2 * rate(case, number), **PLAN)
    outcomes = {(4, 1): 100, (4, 2): "oom", (8, 1): 200}
    write_run(root / "broken", lambda case, number: outcomes.get((case.axes.batch, number)), **PLAN)
    (root / "plan.toml").write_text('suite = "suite.toml"\nrounds = 6')
    (root / "suite.toml").write_text("[workloads]\nwlm = 1\nvae = 1")
    (root / "other.toml").write_text("[workloads]\nwlm = 3\nvae = 1")
    for name, rates in {"a": {"wlm": 16, "vae": 1}, "b": {"wlm": 81, "vae": 81}}.items():
        suite = str(root / "suite.toml")
        write_run(root / name, lambda case, number, rates=rates: rates[case.workload], suite=suite, rounds=6)
    return root


def csv_frame(*arguments):
    return pandas.read_csv(io.StringIO(in_process(*arguments, "--format", "csv").stdout))


def test_a_loaded_run_has_the_fields_of_the_json_report(root):
    result = trainmark.load(root / "before")
    assert [case.rate.value for case in result.cases] == pytest.approx([103.5, 203.5])
    assert (result.comparisons[0].verdict, result.passed) == ("faster", True)
    assert as_plain(result) == {**read_json("report", root / "before"), "weights": None}
    assert pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.complete = False


def test_an_archive_loads_by_a_path_from_home(root, tmp_path, monkeypatch):
    assert in_process("pack", root / "before", "--output", tmp_path / "run.tar.gz").returncode == 0
    monkeypatch.setenv("HOME", str(tmp_path))
    result = trainmark.load("~/run.tar.gz")
    assert result.cases == trainmark.load(root / "before").cases
    assert trainmark.compare(result, root / "before").comparisons[0].ratio.value == pytest.approx(1)


def test_other_weights_change_the_score_and_are_never_dropped_silently(root):
    plain, weighed = (trainmark.load(root / "a", suite=suite) for suite in (None, root / "other.toml"))
    assert (plain.score.value, weighed.score.value) == pytest.approx((4, 8))
    with pytest.raises(trainmark.UserError, match="loaded with the weights"):
        trainmark.compare(weighed, root / "b")
    comparison = trainmark.compare(weighed.run, root / "b", suite=root / "other.toml")
    assert comparison.score.ratio.value == pytest.approx(81 / 8)


@pytest.mark.parametrize("name", ["before", "broken"])
def test_the_frame_of_cases_is_the_csv_report(root, name):
    frame = trainmark.load(root / name).to_pandas()
    pandas.testing.assert_frame_equal(frame, csv_frame("report", root / name))


def test_the_frame_of_rounds_has_each_trials_own_rate(root):
    result = trainmark.load(root / "before")
    trials = result.to_pandas(rounds=True)
    assert trials.columns.is_unique
    expected = [(batch, number) for batch in (4, 8) for number in range(1, 7)]
    assert [*zip(trials.batch, trials["round"], strict=True)] == expected
    assert [*trials.rate] == pytest.approx([25 * batch + number for batch, number in expected])
    assert [*trials.step_seconds] == pytest.approx([*(10**5 / trials.rate / 10)])
    assert [*trials.groupby("id").rate.median()] == pytest.approx([*result.to_pandas().rate])


def test_a_failed_case_has_rows_for_its_trials_but_no_rate(root):
    trials = trainmark.load(root / "broken").to_pandas(rounds=True)
    assert [*trials.status] == ["ok", "oom", "ok"]
    assert [*trials.rate.isna()] == [True, True, False]
    assert trials.reason[1] == "it broke"


def test_without_pandas_only_frames_are_lost(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    result = trainmark.load(root / "before")
    assert "<table>" in result._repr_html_()
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        result.to_pandas()


def test_two_runs_compare_as_on_the_command_line(root):
    comparison = trainmark.compare(trainmark.load(root / "before"), str(root / MARKUP))
    assert [pair.ratio.value for pair in comparison.comparisons] == pytest.approx([2, 2], rel=1e-3)
    assert as_plain(comparison) == read_json("compare", root / "before", root / MARKUP)
    assert [*comparison.to_pandas().verdict] == ["faster", "faster"]
    steps = trainmark.compare(root / "before", root / MARKUP, metric="step_seconds")
    assert steps.comparisons[0].ratio.value == pytest.approx(0.5, rel=1e-3)


def test_bids_are_ranked_by_score_and_by_value(root):
    ranking = trainmark.compare(
        root / "a", root / "b", plan=root / "plan.toml", price=(1, 1000), devices=[2, 2]
    )
    assert (ranking.winner, ranking.value_winner) == (str(root / "b"), str(root / "a"))
    assert [bid.value for bid in ranking.bids] == pytest.approx([81 * 2 / 1000, 4 * 2])
    assert len(ranking.to_pandas()) == 2


def test_a_check_is_true_only_if_it_passed(root, tmp_path):
    reference = tmp_path / "reference.toml"
    assert in_process("reference", root / MARKUP, "--output", reference).returncode == 0
    assert trainmark.check(trainmark.load(root / MARKUP), reference)
    missed = trainmark.check(root / "before", reference, junit=tmp_path / "junit.xml")
    assert not missed
    assert as_plain(missed) == read_json("check", root / "before", "--reference", reference, code=1)
    assert [*missed.to_pandas().result].count("miss") == 2
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trainmark.load("absent"), "absent is not a run folder"),
        (lambda: trainmark.load(None), "`run`: a path is needed, not None."),
        (lambda: trainmark.load("a", suite="clasic"), "classic"),
        (lambda: trainmark.compare("a"), "Give two runs, or give `plan=FILE`"),
        (lambda: trainmark.compare(plan="plan.toml"), "No run is given."),
        (lambda: trainmark.compare(["a", "b"]), "`runs`: a path is needed, not ['a', 'b']."),
        (lambda: trainmark.compare("a", "b", metric="rat"), "`metric`: "),
        (lambda: trainmark.compare("a", "b", kwh_price=0), "`kwh_price` is for ranking bids."),
        (lambda: trainmark.compare("a", "b", plan="plan.toml", price=0, devices=0), "`price`: it should be"),
        (lambda: trainmark.check("a", "absent.toml"), "absent.toml"),
    ],
)
def test_bad_input_raises_and_names_the_keyword(root, monkeypatch, call, message):
    monkeypatch.chdir(root)
    with pytest.raises(trainmark.UserError) as raised:
        call()
    assert message in str(raised.value)


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_notebook_gets_a_table_and_a_prompt_gets_the_commands_text(root):
    result = trainmark.load(root / "before")
    page = Parsed(result._repr_html_())
    assert "table" in dict(page.tags)
    assert {"103.5", "203.5"} <= set(page.texts)
    assert f"{result!r}\n" == in_process("report", root / "before").stdout


def test_a_users_text_stays_text_in_a_notebook(root):
    page = Parsed(trainmark.compare(root / "before", root / MARKUP)._repr_html_())
    assert not {"img", "script"} & set(dict(page.tags))
    assert any(MARKUP in text for text in page.texts)
    assert {"tex2jax_ignore", "mathjax_ignore"} <= set(page.tags[0][1]["class"].split())
