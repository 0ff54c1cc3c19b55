"""`jaxchaos fit`. test_log_reader.py covers the forms of its input file."""

import functools
import re
import warnings

import numpy as np
import pytest
from helpers import run_python
from logged_system import DT, FIXED_SETTINGS, LOG, OUTPUT_NAMES, POLES, fit_driven_model

import jaxchaos as jc
from jaxchaos.cli.command import main

COLUMN_OPTIONS = ["--outputs", *OUTPUT_NAMES, "--inputs", "valve", "--time", "t"]


@pytest.fixture
def log_path(tmp_path, monkeypatch):
    """The path of a log, which the command fits with fixed settings."""
    fit_driven_model()
    monkeypatch.setattr(jc, "fit_model", functools.partial(jc.fit_model, **FIXED_SETTINGS))
    LOG.to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    return tmp_path / "log.csv"


def run_fit(log_path, *options):
    return main(["fit", str(log_path), *map(str, options)])


def test_fit_writes_the_same_model_as_the_function(log_path, capsys, monkeypatch):
    def compute_unreliable_spectrum(model, k):
        warnings.warn("the exponents are unreliable", RuntimeWarning, stacklevel=1)
        return [0.5, -2][:k]

    monkeypatch.setattr(jc, "lyapunov_spectrum", compute_unreliable_spectrum)
    log_path.write_text(log_path.read_text().replace("\n", "\nm;l/s;%;s\n", 1))
    assert run_fit(log_path, *COLUMN_OPTIONS) == 0
    stdout, stderr = capsys.readouterr()
    model, expected = jc.load_model(log_path.parent / "log-model/model.npz"), fit_driven_model()
    assert (model.dt, model.output_names) == (DT, expected.output_names)
    assert model.validation_error == pytest.approx(expected.validation_error, rel=1e-3)
    assert stdout.startswith("Read 600 rows at dt = 0.5.\nModel: a reservoir of 16 units.\n")
    assert f"Validation error: {model.validation_error:.3g}" in stdout
    assert "logged inputs: 0.5, -2\nWarning: the exponents are unreliable.\n" in stdout
    assert stderr == "jaxchaos: skipped the non-numeric row on line 2\n"
    assert (log_path.parent / "log-model/forecast.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_fit_prints_the_slowest_pole_and_replaces_only_its_own_files(log_path, capsys):
    model_path = log_path.parent / "log-model/model.npz"
    assert run_fit(log_path, *COLUMN_OPTIONS, "--exponents", 0, "--seed", 1) == 0
    first_contents = model_path.read_bytes()
    assert run_fit(log_path, *COLUMN_OPTIONS) == 0
    assert model_path.read_bytes() != first_contents
    exponent = re.search(r"exponents per unit of 't'.*: (\S+), \S+\n", capsys.readouterr().out)[1]
    assert float(exponent) == pytest.approx(np.log(POLES[0]) / DT, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "log-model"], "model.npz exists and would be overwritten"),
        (["--out", "log.csv"], "cannot write to log.csv"),
        (["--out", "log.csv/a/b"], "cannot write to log.csv/a/b"),
        (["--out", "tanks.npz"], "--out names a directory"),
        (["--out", "new", "--dt", "0"], "--dt must be above 0, not 0"),
        (["--out", "new", "--exponents", "-1"], "--exponents must be at least 0"),
        (["--out", "new", "--inputs", "valv"], "no column 'valv': did you mean 'valve'?"),
    ],
)
def test_error_precedes_the_fit_and_changes_no_file(
    log_path, options, message, capsys, monkeypatch
):
    monkeypatch.chdir(log_path.parent)
    monkeypatch.setattr(jc, "fit_model", None)
    (user_path := log_path.parent / "log-model/model.npz").parent.mkdir()
    user_path.write_text("user data")
    assert run_fit("log.csv", "--outputs", "flow", *options) == 1
    assert message in capsys.readouterr().err
    assert sorted(log_path.parent.rglob("*")) == [user_path.parent, user_path, log_path]
    assert user_path.read_text() == "user data"


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG.assign(flow=3), "'flow'.* constant"),
        (LOG[:12], "too few rows"),
        (LOG.assign(valve=-0.3 * LOG["flow"]), "'valve'.* function of"),
    ],
)
def test_unusable_data_give_one_line_and_no_output(log_path, log, message, capsys):
    log.to_csv(log_path, index=False)
    assert run_fit(log_path, *COLUMN_OPTIONS) == 1
    assert re.fullmatch(f"jaxchaos: .*log.csv: .*{message}.*\n", capsys.readouterr().err)
    assert list(log_path.parent.iterdir()) == [log_path]


@pytest.mark.slow
def test_help_imports_neither_jax_nor_pandas():
    code = """
import contextlib, sys
from jaxchaos.cli.command import main
with contextlib.suppress(SystemExit):
    main(["fit", "--help"])
print(sorted(sys.modules.keys() & {"jax", "pandas", "numpy"}))
"""
    assert run_python(code).splitlines()[-1] == "[]"
