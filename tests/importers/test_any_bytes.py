"""Whatever the bytes, an import gives a sound report or a user's error. Seeds make a failure repeatable."""

import contextlib
import faulthandler
import gzip
import json
import random
import re

import logs
import pytest
import recent_logs

from trainmark.analysis.compare.across_runs import compare_runs
from trainmark.analysis.report import make_report
from trainmark.errors import UserError
from trainmark.importers.failure_patterns import Troubles
from trainmark.importers.logs.headers import Headers
from trainmark.importers.registry import READERS
from trainmark.importers.runs import write_run
from trainmark.importers.scanner import Scan
from trainmark.present.html.run import page_of
from trainmark.present.report import REPORT
from trainmark.present.views.comparison import COMPARISON

TABLE = (
    "workload;rate;batch;ranks;weight;unit\nwlm;1.234,5;8;1;2;words/s\nwlm;12,5;8;2;2;words/s\nvae;3;;;1;\n"
)
SEEDS = [log.encode() for log, _ in logs.CLEAN.values()] + [TABLE.encode()]
SEEDS += [log.encode() for log in recent_logs.CLEAN.values()]
ODD = [b"0", b"-1", b"nan", b"inf", b"1e999", b"1e-320", b"9" * 400, b"0.0", b"", b"null", b"[]", b"{}", b'"']
ODD += [b"true", b"NaN", b'"\\ud800"', b"[" * 5000, "٣²".encode(), b"../..", b"\n", b"=1+1", b"1e308"]


def mutate(chance, data):
    start = chance.randrange(len(data) + 1)
    words = [*re.finditer(rb"[\d.]+" if chance.random() < 0.7 else rb'"[^"]*"|\w+', data)]
    lines = data.splitlines(keepends=True)
    match chance.randrange(8):
        case 0:
            return data[:start] + chance.randbytes(chance.randrange(9)) + data[start + chance.randrange(9) :]
        case 1:
            return data[:start] + (other := chance.choice(SEEDS))[chance.randrange(len(other)) :]
        case 2:
            return b"".join(line * chance.choice((0, 1, 1, 1, 2)) for line in lines)
        case 3:
            return b"".join(chance.sample(lines, len(lines)))
    word = chance.choice(words) if words else None
    return data[: word.start()] + chance.choice(ODD) + data[word.end() :] if word else data


@pytest.fixture(autouse=True)
def a_hang_ends_the_tests():
    faulthandler.dump_traceback_later(600, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.mark.system
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.thorough] * (seed > len(logs.CLEAN)))
        for seed in range(len(SEEDS))
    ],
)
def test_a_damaged_log_never_crashes_an_import(tmp_path, seed):
    chance, imported = random.Random(seed), 0
    for attempt in range(300 if seed <= len(logs.CLEAN) else 100):
        data = SEEDS[seed]
        for _ in range(chance.randrange(1, 6)):
            data = mutate(chance, data)
        if attempt % 10 == 9:
            data = mutate(chance, gzip.compress(data, mtime=0))
        with contextlib.suppress(UserError):
            found = logs.read(tmp_path, data)
            assert all(
                (observation.status == "ok") == (observation.rate is not None and observation.rate > 0)
                for observation in found
            )
            run = write_run(found, tmp_path / str(attempt), None).read()
            report = make_report(run)
            assert sum(
                len(case["rounds"]) for case in json.loads(REPORT.render(report, "json"))["cases"]
            ) == len(found)
            for name in ("text", "csv", "json"):
                assert "unverified" in REPORT.render(report, name).lower().encode().decode()
                COMPARISON.render(compare_runs(run, run), name)
            page_of(report, tmp_path)
            imported += 1
    assert imported > attempt / 10


def test_long_lines_of_each_patterns_own_start_end(tmp_path):
    """A pattern that backtracks without bound would take hours over these."""
    scan = Scan("", [], {})
    starts = {rule[0] for kind in (Headers, Troubles, *READERS.values()) for rule in kind(scan).rules()}
    assert len(starts) > 40
    for start in sorted(starts):
        parts = [start + fill * 40_000 for fill in ("1", " ", "a", " a=1", "[", "(")] + [start * 10_000]
        with contextlib.suppress(UserError):
            logs.read(tmp_path, b"".join(SEEDS).decode() + "\n".join(parts))
    for fill in ("1", "1,", "1.", " ", "a", "(", '"', "1 ", "a/"):
        with contextlib.suppress(UserError):
            logs.read(tmp_path, f"workload;rate;unit\n{fill * 40_000};{fill * 40_000};{fill * 40_000}\n")
