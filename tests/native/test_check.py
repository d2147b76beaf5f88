"""`jaxdrift check`, and what "auto" does with its record. The CPU threads that stand in for a GPU play the card."""

import functools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxdrift as jd
from jaxdrift._checking import trials
from jaxdrift._cli.app import main
from jaxdrift._native import library, record
from jaxdrift._native.record import Trial

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

CARD = SimpleNamespace(platform="gpu", device_kind="Tesla T4", client=SimpleNamespace(platform_version="cuda 13000"))
MACHINE = record.Machine("Tesla T4", "cuda 13000", "0123456789abcdef", "0.10.2")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def run_check(*flags):
    with pytest.raises(SystemExit) as stop:
        main(["check", "--kernel", "line round", *flags])
    return stop.value.code


@pytest.mark.exhaustive
def test_the_table_covers_every_mode_size_and_precision_and_is_recorded(capsys):
    assert run_check("--json") == 0
    (printed,) = json.loads(capsys.readouterr().out)
    assert len({(each["precision"], each["mode"], each["games"]) for each in printed["trials"] if each["agrees"]}) == 12
    machine = record.Machine(*(printed[name] for name in record.Machine._fields))
    assert [trial._asdict() for trial in record.recorded_trials(machine)] == printed["trials"]
    assert record.recorded_trials(machine._replace(driver="a later one")) == ()


@pytest.mark.parametrize(("ours", "theirs"), [(1.01, 1), (np.nan, 1), (np.nan, np.nan), (np.inf, np.inf)])
def test_a_wrong_answer_fails_and_so_does_nan_on_both_sides(ours, theirs, monkeypatch, capsys):
    monkeypatch.setattr(trials, "_smooth_inputs", lambda *_: ())
    monkeypatch.setattr(
        trials, "in_mode", lambda mode, case, target, _: [jax.numpy.full(1, ours if target else theirs)]
    )
    assert run_check() == 1
    assert capsys.readouterr().out.count("DISAGREES") == 12


def test_an_unknown_kernel_is_named(capsys):
    assert run_check("--kernel", "plane rounds 2") == 1
    assert "did you mean 'plane round 2'" in capsys.readouterr().err


def trial(mode, games, speedup, cells=500, agrees=True):
    return Trial("line round", "float64", mode, games, cells, 0.0, agrees, 1.0, speedup)


@pytest.fixture
def on_card(monkeypatch):
    threads = library.register("threads", "cpu")
    monkeypatch.setattr(library, "default_devices", lambda: (CARD,))
    monkeypatch.setattr(library, "runnable_builds", lambda platform: ("cuda",) * (platform == "cuda"))
    monkeypatch.setattr(library, "register", lambda *_: threads)
    monkeypatch.setattr(library, "machine_of", lambda *_: MACHINE)
    monkeypatch.setattr(library, "_say_once", functools.cache(library._say_once.__wrapped__))


def value(delta):
    return jd.value(jd.Game(loss=jd.losses.Exponential(1), delta=delta).discretize(16))


def kernel_calls(function, games):
    return jax.jit(jax.vmap(function)).lower(np.ones(games)).as_text().count("custom_call @jaxdrift_")


@pytest.mark.filterwarnings("error")
def test_with_no_record_auto_says_so_once_and_takes_jax(on_card):
    with pytest.warns(RuntimeWarning, match="jaxdrift check"):
        assert kernel_calls(value, 100) == 0
    assert kernel_calls(value, 101) == 0
    assert library.choose_target("native", None) is not None


@pytest.mark.parametrize(
    ("recorded", "games", "calls"),
    [
        ([trial("value", 1, 0.5), trial("value", 64, 9)], 64, 1),
        ([trial("value", 1, 0.5), trial("value", 64, 9)], 63, 0),
        ([trial("value", 1, 9, cells=16)], 64, 0),
        ([trial("value", 1, 9), trial("tangent", 1, 9, agrees=False)], 64, 0),
    ],
    ids=["faster", "small batch", "large window", "wrong in another mode"],
)
def test_auto_takes_a_kernel_only_where_it_was_right_and_faster(on_card, recorded, games, calls):
    trials.save_trials(MACHINE, recorded)
    assert kernel_calls(value, games) == calls


def test_the_kernels_adjoint_can_follow_a_value_from_jax(on_card):
    trials.save_trials(MACHINE, [trial("value", 1, 0.5), trial("adjoint", 1, 9)])
    assert kernel_calls(jax.grad(value), 1) == 2
    assert jax.grad(value)(1.0) == pytest.approx(-4 * np.sinh(0.25) * (np.cosh(0.25) - np.sinh(0.25) / 4) ** 15)


def test_a_record_of_version_1_opens_and_a_damaged_one_proves_nothing():
    MACHINE.record_file.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "data" / "version_1" / "check.json", MACHINE.record_file)
    assert record.recorded_trials(MACHINE) == (trial("value", 64, 9.0),)
    MACHINE.record_file.write_text("{")
    assert record.recorded_trials(MACHINE) == ()
