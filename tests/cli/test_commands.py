import json
import shlex

import jax
import numpy as np
import pytest
import xarray as xr

import jaxdrift as jd
from jaxdrift._cli.app import main
from jaxdrift._cli.notation import read_loss
from tests import oracles


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder. Returns what it printed, or its error if it is to fail."""
    monkeypatch.chdir(tmp_path)

    def run(line, fails=False):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        printed = capsys.readouterr()
        assert bool(stopped.value.code) == fails, printed.err
        return printed.err if fails else json.loads(printed.out) if "--json" in line else printed.out

    yield run
    jax.config.update("jax_enable_x64", True)


@pytest.mark.exhaustive
def test_a_schedule_is_an_ordinary_delta(command):
    late = "--loss 'Interval(1)' --delta 'Schedule([0.5], [0, 2])'"
    assert command(f"solve {late} --json")["value"] == pytest.approx(0.049561605, abs=1e-6)
    command(f"sweep {late} --axis delta.values.0=0,2 -o late.nc")
    np.testing.assert_allclose(jd.load("late.nc")["value"].squeeze(), [0.049561605, oracles.interval(2, 1)], atol=1e-6)


def test_a_long_mistake_is_not_echoed(command):
    assert len(command(f"solve --loss 'PiecewiseLinear([{'1,' * 25_000}'", fails=True)) < 600


def test_solve(command):
    facts = command("solve --loss 'Interval(half_width=1)' --start 0.5 --json")
    assert facts["value"] == pytest.approx(oracles.interval(1, 1, 0.5))
    assert facts["weights"] == pytest.approx(-oracles.central_difference(lambda s: oracles.interval(1, 1, s), 0.5))
    assert facts["gradient"]["delta"] == pytest.approx(
        oracles.central_difference(lambda d: oracles.interval(d, 1, 0.5), 1)
    )
    assert "0.0904177" in command("solve --loss 'interval(1)' --float32")


@pytest.mark.exhaustive
def test_solve_an_unscaled_game(command):
    line = "solve --loss 'zero-one(tie=1)' --delta 0.2 --rounds 21 --steps -1,0,1 --unscaled --json"
    assert command(line)["value"] == pytest.approx(0.2817201221)


def test_sweep_prints_a_summary_and_saves(command):
    printed = command(
        "sweep --loss ZeroOne --loss 'Interval(1)' --delta 0:2:64 --rounds 100,inf -o out/a.csv --plot a.png"
    )
    assert "256 games" in printed
    np.testing.assert_allclose(jd.load("out/a.csv")["value"][1, :, 1], oracles.interval(np.linspace(0, 2, 64), 1))
    assert "already exists" in command("sweep --loss ZeroOne -o out/a.csv", fails=True)


FLAGS = "sweep --loss 'Interval(1)' --delta 0:1:3 --axis loss.half_width=1,2 --gradient delta -o flags.nc"


@pytest.mark.parametrize(
    "text",
    [
        'loss = ["Interval(1.0)"]\ndelta = [0.0, 0.5, 1.0]\ngradient = ["delta"]\n'
        '[axis]\n"loss.half_width" = [1.0, 2.0]',
        '\ufeffLoss = "interval(HALF_WIDTH=1)"\r\nDELTA = "0:1:3"\r\nGradients = "Delta"\r\n'
        "[Axes]\r\nloss.Half_Width = [1, 2]",
        'delta = [0, "0.5:1:2"]\ngradient = "delta"\naxis = {loss.half_width = "1,2"}\n'
        '[[loss]]\ntype = "Interval"\nhalf_width = 1',
    ],
    ids=["clean", "as typed", "tables"],
)
def test_a_toml_file_equals_the_flags(command, tmp_path, text):
    (tmp_path / "sweep.toml").write_bytes(text.encode())
    command(FLAGS)
    command("sweep sweep.toml -o file.nc")
    xr.testing.assert_identical(jd.load("file.nc"), jd.load("flags.nc"))


def test_a_toml_file_names_the_users_own_loss(command, tmp_path):
    (folder := tmp_path / "study").mkdir()
    (folder / "my_losses.py").write_text("def line(s):\n    return 3 * s\n")
    (folder / "sweep.toml").write_text('rounds = 10\ndelta = 2\noutput = "a.nc"\n[loss]\nmine = "my_losses:line"')
    assert command("sweep study/sweep.toml --json")["value"] == [[[pytest.approx(-6)]]]
    assert "--loss" in command("sweep study/a.nc", fails=True)
    assert command("sweep study/a.nc --loss my_losses:line --json")["axes"]["loss"] == ["mine"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('loss = "Hinge"\ndetla = 1', "did you mean 'delta'"),
        ('loss = "Hinge"\ndelta = 1\nDelta = 2', "twice"),
        ('loss = "Hinge"\nunscaled = "no"', "true or false"),
        ('loss = "Hinge"\ndelta = true', "delta must be"),
        ('loss = "Hinge"\n[axis]\nrounds = 5', "above the [axis] table"),
        ("loss = Hinge", "not valid TOML"),
        ("delta = 1", "needs a loss"),
    ],
)
def test_a_bad_toml_file_is_explained(command, tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    assert message in command("sweep sweep.toml", fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve --loss Intreval", "did you mean 'Interval'"),
        ("solve --loss Interval", "half_width"),
        ("solve --loss 'Interval(width=1)'", "did you mean 'half_width'"),
        ("solve --loss '__import__(\"os\").getcwd()'", "cannot read"),
        ("solve --loss nowhere:loss", "cannot import"),
        ("solve --loss missing.json", "missing.json"),
        ("solve --loss Hinge --delta 15 --rounds 100", "225 rounds"),
        ("solve --loss Hinge --float32 --tolerance 1e-9", "below the rounding error"),
        ("solve --loss Hinge --plot a.doc", ".png"),
        ("sweep --loss Hinge --delta 0:1", "first:last:count"),
        ("sweep --loss Hinge --delta 0:1:1e12", "over the limit"),
        ("sweep --loss Hinge --delta -1", "no game was solved"),
        ("sweep --loss Hinge --processes 2", "go together"),
        ("calibrate delta --loss ZeroOne --target 0.9 --bracket 0,1", "0.5 at delta = 0"),
    ],
)
def test_an_error_is_one_line(command, line, message):
    last = command(line, fails=True).splitlines()[-1]
    assert last.startswith("Error: ")
    assert message in last


@pytest.mark.parametrize("name", ["solve", "sweep", "play", "design", "calibrate", "figures"])
def test_help_shows_an_example(command, name):
    assert f"Example:\n    jaxdrift {name} " in command(f"{name} --help")


@pytest.mark.exhaustive
def test_play(command, tmp_path):
    facts = command("play --loss 'Interval(1)' --sheep 2000 --plot sheep.png --json")
    assert 0.06 < facts["loss"] <= facts["bound"] == pytest.approx(0.0683816)
    assert (tmp_path / "sheep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
def test_a_designed_loss_serves_other_commands(command):
    designed = command("design --delta 1 -o loss.json --plot loss.svg --json")
    assert designed["objective"] == pytest.approx(0.381086, abs=1e-4)
    assert command("sweep --loss loss.json --json")["value"] == [[pytest.approx(designed["objective"])]]


def test_calibrate(command):
    facts = command("calibrate loss.half_width --loss 'Interval(1)' --target 0.05 --bracket 0.5,3 --plot a.pdf --json")
    np.testing.assert_allclose([facts["result"], facts["d_delta"]], [1.214331, -0.626218], atol=1e-6)


@pytest.mark.exhaustive
def test_figures(command, tmp_path):
    command("figures")
    assert sorted(path.name for path in (tmp_path / "figures").iterdir()) == [f"figure{n}.png" for n in (1, 2, 3)]
    assert "--overwrite" in command("figures", fails=True)


def test_the_command_line_can_call_a_class_of_your_own():
    _, loss = read_loss("tests.storage.release_3:Ramp(width=2)")
    assert loss(1.0) == 0.5
