"""Real runs with params, and of two workload files against each other."""

import importlib.util

import pytest
from commands import ROOT, TINY, by_workload, run_json, write_workload

ONCE = [*TINY, "--rounds", 1]
WIDE = """
def build(self):
    width = self.param("width", 2 * 8)
    self.details = {"replaced": True}
    self.model = Part(nn.Linear(16, width), SGD(lr=0.01))

def step(self, batch, trainer):
    trainer.update(self.model, self.param("scale", 1.0) * self.loss(batch))
    return len(batch)
"""
NEVER_READS = 'def predict(self, batch): return self.param("width", self.batch)'


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("params")
    files = [write_workload(folder, *pair) for pair in (("plain", "pass"), ("wide", WIDE))]
    files.append(write_workload(folder, "never_reads", f"unit = 'rows'\n{NEVER_READS}"))
    options = ["--param", "width=4,04,32", "--steps", 12, "--out", folder / "run"]
    return run_json("run", *files, *ONCE, *options, code=1)


@pytest.mark.system
def test_a_value_changes_the_model(report):
    cases = [case for case in report["cases"] if case["workload"] == "wide"]
    assert [case["evidence"]["parameters"] for case in cases] == [17 * 4, 17 * 4, 17 * 32]
    assert cases[2]["evidence"]["params"]["read"] == {"width": 32, "scale": 1.0}


@pytest.mark.system
def test_cases_that_ran_the_same_thing_are_not_compared(report):
    never_read = by_workload(report)["never_reads"]
    assert (never_read["status"], "width=32 had no effect" in never_read["reason"]) == ("invalid", True)
    along = [
        (pair["workload"], pair["other"]) for pair in report["comparisons"] if pair["axis"] != "workload"
    ]
    assert along == [("wide", "32")]
    assert any("read 4 and 04 as the same value" in finding["message"] for finding in report["findings"])


@pytest.mark.system
def test_two_files_take_turns(report):
    last = report["comparisons"][-1]
    assert (last["baseline"], last["other"], last["interleaved_pairs"]) == ("plain", "wide", 1)
    assert last["also_differs"] == [
        {"what": "number of weights", "baseline": "272", "other": "544"},
        {"what": "param width", "baseline": None, "other": "32"},
    ]


@pytest.mark.system
def test_a_command_receives_its_words_and_a_forgotten_param_is_named(tmp_path):
    (tmp_path / "count.py").write_text("import sys; print('rate', int(sys.argv[1]) * len(sys.argv))")
    (suite := tmp_path / "suite.toml").write_text(
        "[workloads.counts]\ncommand = 'python count.py {n} {precision}'\nrate = 'rate (\\d+)'\n"
        "map.precision = { fp32 = '', bf16 = '--dtype bf16' }\n"
        "[workloads.forgot]\ncommand = 'python count.py {m}'\nrate = 'rate (\\d+)'\n"
    )
    options = ["--param", "n=5,7", "--precision", "fp32,bf16", "--out", tmp_path / "run"]
    report = run_json("run", "--suite", suite, *ONCE, *options, code=1)
    assert [case["rates"] for case in report["cases"]] == [[10], [14], [20], [28], []]
    assert any("give --param m=VALUE" in finding["message"] for finding in report["findings"])


@pytest.mark.system
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_the_hugging_face_example_trains_offline(tmp_path):
    options = ["--param", "depth=3", "--param", "attention=eager", "--steps", 6, "--out", tmp_path / "run"]
    example = ROOT / "examples" / "hugging_face.py"
    [case] = run_json("run", example, *ONCE, *options, env={"HF_HUB_OFFLINE": "1"})["cases"]
    layer = 4 * 32 * 32 + 3 * 32 * 96 + 2 * 32  # attention, the gated MLP and two norms
    assert case["evidence"]["parameters"] == 3 * layer + 2 * 100 * 32 + 32
    assert (case["unit"], case["evidence"]["window"]["items"]) == ("tokens/s", 6 * 8 * 16)


@pytest.mark.frameworks
@pytest.mark.thorough
def test_each_value_is_traced_and_checked_for_jax(tmp_path):
    options = ["--framework", "torch,jax", "--param", "width=4,32", "--param", "scale=2"]
    options += ["--steps", 6, "--out", tmp_path / "run"]
    report = run_json("run", write_workload(tmp_path, "wide", WIDE), *ONCE, *options)
    assert [case["evidence"]["parameters"] for case in report["cases"]] == [68, 544] * 2
    assert [(check["params"], check["parameters"], check["verdict"]) for check in report["parity"]] == [
        ("scale=2,width=4", 68, "passed"),
        ("scale=2,width=32", 544, "passed"),
    ]
