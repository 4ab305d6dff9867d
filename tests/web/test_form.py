"""What the form says of its fields: mistakes in its own words, defaults, and devices."""

import pytest
from commands import wait_for
from runs import platform

from trainmark.errors import UserError
from trainmark.web import form_devices
from trainmark.web.form import Form


@pytest.fixture(scope="module")
def form():
    return Form(None, [])


@pytest.mark.parametrize(
    ("name", "typed", "problem"),
    [
        ("rounds", "abc", "Give one whole number."),
        ("rounds", "3,6", "Give one whole number."),
        ("rounds", "max", "Give one whole number."),
        ("rounds", "0", "Give at least 1."),
        ("rounds", "1001", "Give at most 1,000."),
        ("layers", "1.5", "Give one whole number."),
        ("seconds", "0,5", "Give one number, such as 10 or 0.5."),
        ("seconds", "-1", "Give more than 0."),
        ("ranks", "1 2", "Give a whole number, or several with commas between."),
        ("ranks", "max", "Give a whole number, or several with commas between."),
        ("batch", "8,0", "Give at least 1."),
        ("batch", "1,024", "A comma separates values, so write 1,024 without its comma."),
        ("sequence", "1", "Give at least 2."),
        ("size", "huge", "'huge' is not offered. Choose one of those shown."),
        (
            "link_rate",
            "1gbit",
            "Link rate shapes the links between ranks, and one rank has none. Set Ranks to 2.",
        ),
    ],
)
def test_a_mistake_is_named_at_its_field(form, name, typed, problem):
    assert form.problems({name: [typed]}) == {name: problem}


def test_every_wrong_field_is_named_at_once(form):
    assert form.problems({"rounds": ["x"], "seconds": ["0.5"], "tp": ["x"]}).keys() == {"rounds", "tp"}


def test_what_the_advice_suggests_is_taken(form):
    chosen = {"seconds": [" 0.5 "], "rounds": ["6"], "batch": ["8, MAX"], "ranks": ["1,2"]}
    assert form.problems(chosen) == {}
    assert form.arguments(chosen) == ["--seconds=0.5", "--rounds=6", "--batch=8, MAX", "--ranks=1,2"]


def test_defaults_follow_the_other_choices_and_the_site_file(form, tmp_path):
    def shown(form, **chosen):
        defaults = form.defaults({name: [value] for name, value in chosen.items()})
        return [defaults[name] for name in ("size", "rounds", "seconds", "tuning")]

    assert shown(form) == ["by the device", "9", "3 or 10", "tuned"]
    assert shown(form, device="cpu") == ["small", "9", "3", "tuned"]
    assert shown(form, device="cuda", rounds="abc") == ["full", "9", "10", "tuned"]
    assert shown(form, suite="accept", size="full")[1:3] == ["6", "3"]
    site = tmp_path / "site.toml"
    site.write_text('[defaults]\nsize = "tiny"\nrounds = 4\ntuning = "plain"\ntimeout = 60')
    form = Form(str(site), [])
    assert shown(form) == ["tiny", "4", "0.2", "plain"]
    [problem] = form.problems({"seconds": ["90"]}).values()
    assert problem.endswith("Raise the site file's `timeout`.")


def test_only_devices_that_the_host_has_are_taken(monkeypatch):
    class OneGpu:
        first = "place"
        usable = platforms = {first: platform(gpus=1)}  # noqa: RUF012

        def __init__(self, pool):
            pass

    def unreachable(pool):
        raise UserError("n1 does not answer.")

    def looked(inventory):
        monkeypatch.setattr(form_devices, "Inventory", inventory)
        form = Form(None, [])
        wait_for(lambda: form.devices.look() or form.devices.found)
        return form

    form = looked(OneGpu)
    assert (form.devices.kinds, form.defaults({})["device"]) == (("cpu", "cuda"), "cuda")
    assert [bool(form.problems({"device": [kind]})) for kind in ("cuda", "mps")] == [False, True]
    form = looked(unreachable)
    assert "n1 does not answer." in form.devices.note
    assert form.problems({"device": ["mps"]}) == {}
