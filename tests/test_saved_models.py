"""`save_model`, `load_model`, and the committed sample of each format."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import run_python
from logged_system import INPUT_NAMES, LOG, OUTPUT_NAMES, fit_driven_model

import jaxchaos as jc

SAMPLE_DIRECTORY = Path(__file__).parent / "samples"
HISTORY, INPUTS = LOG[OUTPUT_NAMES][:400], LOG[INPUT_NAMES]


@pytest.fixture
def path(tmp_path):
    jc.save_model(fit_driven_model(), tmp_path / "model.npz")
    return tmp_path / "model.npz"


def update_file(path, edit):
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].item())
    edit(header, arrays)
    np.savez(path, **arrays | {"header": json.dumps(header)})


def test_loaded_model_is_identical(path):
    model, loaded = fit_driven_model(), jc.load_model(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    jax.tree.map(np.testing.assert_array_equal, loaded, model)


@pytest.mark.slow
def test_new_process_gives_identical_forecasts(path):
    code = """
import sys, numpy as np, jaxchaos as jc
data = np.load(sys.argv[2])
np.save(sys.argv[3], jc.load_model(sys.argv[1]).forecast(data["history"], inputs=data["inputs"]))
"""
    np.savez(path.with_name("data.npz"), history=HISTORY, inputs=INPUTS)
    run_python(code, path, path.with_name("data.npz"), path.with_name("forecast.npy"))
    expected = fit_driven_model().forecast(HISTORY, inputs=INPUTS)
    np.testing.assert_array_equal(np.load(path.with_name("forecast.npy")), expected)


def test_format_1_sample_forecasts_its_log():
    model = jc.load_model(SAMPLE_DIRECTORY / "model-1.npz")
    assert (list(model.output_names), model.dt) == (OUTPUT_NAMES, 0.5)
    forecast = model.forecast(HISTORY, inputs=INPUTS)
    np.testing.assert_allclose(forecast, LOG[OUTPUT_NAMES][400:], atol=0.02)


def remove_state_column(header, arrays):
    name = header["model"]["initial_states"]["@array"]
    arrays[name] = arrays[name][:, :-1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, _: header.update(format=99), "has format 99, .*upgrade"),
        (lambda header, _: header.clear(), "was not written by save_model"),
        (lambda header, _: header["model"].pop("dt"), "is corrupt: .*dt"),
        (lambda header, _: header["model"].update(dt=-1), "is corrupt: .*dt must be above 0"),
        (lambda header, _: header["model"].update({"@class": "jaxchaos.Box"}), "has the class"),
        (lambda _, arrays: arrays.clear(), "is corrupt: it has no entry"),
        (lambda _, arrays: arrays.update(code=np.array([print])), "is damaged, or is not a"),
        (remove_state_column, "is corrupt"),
    ],
)
def test_edited_file_is_rejected(path, edit, message):
    update_file(path, edit)
    with pytest.raises(ValueError, match=f"model.npz .*{message}"):
        jc.load_model(path)


def test_truncated_or_foreign_file_is_rejected(path):
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is damaged, or is not a jaxchaos file"):
        jc.load_model(path)
    np.savez(path, header=np.arange(3))
    with pytest.raises(ValueError, match="was not written by save_model"):
        jc.load_model(path)


def test_runs_and_models_name_the_other_loader(path):
    with pytest.raises(ValueError, match="is a saved model, not a saved run: .* load_model"):
        jc.load_run(path)
    with pytest.raises(ValueError, match="is a saved run, not a saved model: .* load_run"):
        jc.load_model(SAMPLE_DIRECTORY / "table-2.npz")


def test_failed_save_keeps_the_existing_file(path):
    contents, model = path.read_bytes(), fit_driven_model()
    with pytest.raises(TypeError, match="model must be an instance of jaxchaos.ReservoirModel"):
        jc.save_model(path, model)
    with pytest.raises(ValueError, match=r"model is a batch of shape \(2,\)"):
        jc.save_model(jax.tree.map(lambda x: np.stack([x, x]), model), path)
    assert path.read_bytes() == contents
