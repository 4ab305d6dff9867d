"""The short report of a terminal, on generated runs."""

import dataclasses
import os
import pty
import re
import subprocess

import pytest
from commands import TRAINMARK, in_process, read_json
from runs import write_run

from trainmark.analysis.finding import Finding
from trainmark.analysis.report import make_report
from trainmark.present.brief import brief
from trainmark.present.document import Table, as_text
from trainmark.present.names import describe_value
from trainmark.present.sections.headline import headline, key_findings, tone_of
from trainmark.present.tidying import without_constant_columns
from trainmark.worker.protocol import Load

RAN = "bf16 ran 1.10 times as fast as fp32"
ESCAPE = re.compile(r"\x1b\[[\d;]*m")


def shown(folder, outcome, *arguments, **options):
    write_run(folder / "run", outcome, **options)
    return in_process("report", "run", *arguments, cwd=folder).stdout


def words(text):
    return " ".join(text.split())


def test_the_quick_suite_fits_a_screen_however_many_notes_it_has(tmp_path):
    def loads(case):
        return {"n1": Load(other_cpu_share=0.5 if case.workload in ("vae", "wlm") else 0.0)}

    report = make_report(
        write_run(tmp_path / "run", lambda case, n: 123456.0, loads=loads, quick=True).read()
    )
    many = [
        Finding(kind, f"Something {n} " * 12, [report.cases[n].id])
        for n, kind in enumerate(["drift", "stalls"] * 8)
    ]
    text = as_text(brief(dataclasses.replace(report, findings=[*many, *report.findings]))).replace(
        str(tmp_path), ""
    )
    lines = text.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert lines[0].startswith("Score: ")
    assert "first look, with no interval" in words(text)
    assert "Other load disturbed 2 of 19 cases" in words(text)
    assert "this run measured the CPU" in text
    left = int(re.search(r"--full has (\d+) more notes, on .*drift", words(text))[1])
    assert left + sum(line.startswith("- ") for line in lines) - 1 == len(many) + len(report.findings)
    assert not any(case.id in text for case in report.cases)


@pytest.mark.parametrize(
    ("ratios", "sentence"),
    [
        ([1.7, 1.8, 1.8, 1.8, 1.8, 1.9], "bf16 is 1.80 times as fast as fp32 (95% interval 1.70 to 1.90)."),
        ([0.4, 0.5, 0.5, 0.5, 0.5, 0.8], "fp32 is 2.00 times as fast as bf16 (95% interval 1.25 to 2.50)."),
        ([0.99, 1, 1, 1, 1, 1.01], "bf16 and fp32 are equally fast, to within 2%."),
        ([0.9, 1.1, 1.1, 1.1, 1.1, 1.3], f"{RAN} (95% interval 0.90 to 1.30), so it is unclear"),
        ([1.01, 1.1, 1.1, 1.1, 1.1, 1.3], f"{RAN} (95% interval 1.01 to 1.30), which may be less than 2%"),
        ([1.1, 1.1], f"{RAN}, which may be chance: an interval needs at least 6"),
    ],
)
def test_a_comparison_says_which_is_faster_and_how_surely(tmp_path, ratios, sentence):
    def rate(case, number):
        return 100.0 * (ratios[number - 1] if case.axes.precision == "bf16" else 1)

    options = {"workloads": "vae", "precision": "fp32,bf16", "rounds": len(ratios)}
    assert words(shown(tmp_path, rate, **options)).startswith(f"vae: {sentence}")


@pytest.mark.parametrize("arguments", [[], ["--full"]])
def test_only_a_run_of_the_suite_speaks_of_a_score(tmp_path, arguments):
    named = shown(tmp_path / "named", lambda case, number: 100.0, *arguments, workloads="vae,wlm", rounds=1)
    assert not re.search(r"\b(score|suite)\b", named, re.IGNORECASE)
    assert "Partial score" in words(
        shown(tmp_path, lambda case, number: 100.0, *arguments, skip="vae", rounds=1)
    )


def test_many_comparisons_are_counted_and_a_suites_own_ranks_are_not_among_them(tmp_path):
    def rate(case, number):
        return (
            {"vae": 50.0, "wlm": 100.0}.get(case.workload, 200.0) if case.axes.precision == "bf16" else 100.0
        )

    text = words(shown(tmp_path, rate, precision="fp32,bf16", rounds=6))
    assert (
        "bf16 against fp32: 0.50 to 2.00 times the rate in 18 comparisons (16 faster, 1 slower, 1 the same)"
        in text
    )
    assert "against 1 rank" not in text


def test_a_failure_comes_first_with_its_log_and_the_command_to_go_on(tmp_path):
    text = shown(
        tmp_path, lambda case, n: "oom" if case.workload == "vae" else 5.0, workloads="wlm,vae", rounds=1
    )
    assert text.startswith("1 of 2 cases is not ok.")
    assert "vae: oom: it broke" in text
    assert os.path.isdir(tmp_path / re.search(r"\S*trials/[^\s)]+", text)[0])
    assert "trainmark run --resume run --retry-failed" in text


def test_an_unfinished_run_says_how_far_it_is_and_how_to_finish(tmp_path):
    text = words(shown(tmp_path, lambda case, n: 5.0 if n == 1 else None, workloads="wlm", rounds=3))
    assert "Results use the 1 of 3 trials finished so far" in text
    assert "To finish it: trainmark run --resume run" in text


def test_an_unfinished_run_counts_the_cases_that_have_a_rate(tmp_path):
    text = shown(tmp_path, lambda case, n: 5.0 if case.workload == "wlm" else None, workloads="wlm,vae")
    assert text.startswith("1 of 2 cases has a rate.")


def test_the_page_of_a_suite_with_a_skipped_workload_says_that_it_has_no_score(tmp_path):
    report = make_report(write_run(tmp_path / "run", lambda case, n: 5.0, skip="vae", rounds=6).read())
    assert headline(report)[0].endswith("but a part of the suite did not run")
    assert tone_of(report) == "warn"
    assert key_findings(report)[0].startswith("No score: the suite also needs vae to be ok. Partial score")


def test_two_paths_that_end_alike_keep_different_names():
    assert describe_value("data", "/lustre/projects/imagenet/train") != describe_value(
        "data", "/nvme/local-copies/imagenet/train"
    )


def test_what_only_sentences_need_stays_out_of_the_json(tmp_path):
    write_run(tmp_path / "run", lambda case, n: 5.0, workloads="wlm", rounds=1)
    assert "names_workloads" not in read_json("report", tmp_path / "run")


def test_a_constant_column_becomes_a_sentence_and_an_empty_one_goes():
    table = Table(["case", ">ranks", "note", ">rate"], [["a", 1, "-", 5], ["b", 1, "", 6]])
    assert without_constant_columns(table) == [
        Table(["case", ">rate"], [["a", 5], ["b", 6]]),
        "In every row: ranks 1.",
    ]


def test_a_terminal_gets_the_same_text_in_colour_unless_it_asks_for_none(tmp_path):
    plain = shown(
        tmp_path, lambda case, n: "failed" if case.workload == "vae" else 5.0, workloads="wlm,vae", rounds=1
    )

    def on_terminal(**environment):
        reader, writer = pty.openpty()
        variables = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
        subprocess.run([*TRAINMARK, "report", "run"], stdout=writer, cwd=tmp_path, env=variables, check=True)
        os.close(writer)
        with open(reader, "rb", buffering=0) as terminal:
            return terminal.read(2**16).decode().replace("\r", "")

    coloured = on_terminal()
    assert "\x1b[1;31mfailed" in coloured
    assert ESCAPE.sub("", coloured) == on_terminal(NO_COLOR="1") == plain
