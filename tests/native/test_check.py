"""The command `jaxdrift check`."""

import json
import shutil

import jax
import numpy as np
import pytest

from jaxdrift._cli.app import main
from jaxdrift._native import trials

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


def run_check(*flags):
    with pytest.raises(SystemExit) as stop:
        main(["check", "--kernel", "line round", *flags])
    return stop.value.code


@pytest.mark.exhaustive
def test_the_table_covers_every_mode_size_and_precision(capsys):
    assert run_check("--json") == 0
    (printed,) = json.loads(capsys.readouterr().out)
    assert len({(each["precision"], each["mode"], each["games"]) for each in printed["trials"] if each["agrees"]}) == 12


@pytest.mark.parametrize(("ours", "theirs"), [(1.01, 1), (np.nan, 1), (np.nan, np.nan), (np.inf, np.inf)])
def test_a_wrong_answer_fails_and_so_does_nan_on_both_sides(ours, theirs, monkeypatch, capsys):
    monkeypatch.setattr(trials, "inputs_for", lambda *_: ())
    monkeypatch.setattr(
        trials, "in_mode", lambda mode, case, target, _: [jax.numpy.full(1, ours if target else theirs)]
    )
    assert run_check() == 1
    assert capsys.readouterr().out.count("DISAGREES") == 12


def test_an_unknown_kernel_is_named(capsys):
    assert run_check("--kernel", "plane rounds 2") == 1
    assert "did you mean 'plane round 2'" in capsys.readouterr().err
