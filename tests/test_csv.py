"""Writing results and tables as CSV files."""

import csv

import numpy as np
import pandas
import pytest
from synthetic_results import make_results

import jaxchaos as jc


def test_csv_escapes_formulas_and_keeps_other_text(tmp_path):
    def save_and_read(data):
        jc.save_csv(data, tmp_path / "out.csv")
        with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    results = make_results([[1], [2]], "agent seed", agent=["=1+1", "ε, small"])
    assert save_and_read(results["episode_return"].rename("@home")) == [
        ["agent", "seed", "'@home"],
        ["'=1+1", "0", "-1.0"],
        ["ε, small", "0", "-2.0"],
    ]
    assert [row[:3] for row in save_and_read(results)][:2] == [
        ["agent", "seed", "episode_length"],
        ["'=1+1", "0", "1.0"],
    ]
    assert save_and_read(jc.summary(results))[1][:2] == ["'=1+1", "1.0"]
    assert save_and_read(jc.summary(results.isel(agent=0)))[0][0] == "median"


def make_results_with_mixed_shapes():
    results = make_results(np.arange(400).reshape(4, 100), "seed episode")
    results["visits"] = ("seed", "episode", "state"), np.arange(2000).reshape(4, 100, 5)
    results["spectrum"] = ("seed", "spectrum_axis0"), np.arange(40).reshape(4, 10)
    return results


def test_csv_has_one_row_per_episode_and_a_file_for_each_other_shape(tmp_path):
    results = make_results_with_mixed_shapes()
    paths = jc.save_csv(results, tmp_path / "out.csv")
    assert [path.name for path in paths] == ["out.csv", "out.visits.csv", "out.spectrum.csv"]
    episodes, visits, spectrum = map(pandas.read_csv, paths)
    assert episodes["episode_length"].tolist() == list(range(400))
    assert "diverged" in episodes
    assert list(visits) == ["seed", "episode", "state", "visits"]
    assert visits["visits"].tolist() == list(range(2000))
    assert spectrum["spectrum"].tolist() == list(range(40))


@pytest.mark.parametrize(
    ("names", "indexers", "expected_row_counts"),
    [
        (["diverged", "episode_return"], {}, [400]),
        (["spectrum", "episode_return", "diverged"], {}, [40, 400]),
        (["visits", "episode_length"], {}, [400, 2000]),
        (["diverged", "spectrum"], {"seed": 0}, [1, 10]),
    ],
)
def test_csv_of_a_selection_has_no_product_of_unrelated_dimensions(
    names, indexers, expected_row_counts, tmp_path
):
    selection = make_results_with_mixed_shapes()[names].isel(indexers)
    paths = jc.save_csv(selection, tmp_path / "out.csv")
    assert [len(pandas.read_csv(path)) for path in paths] == expected_row_counts


def test_variable_names_are_escaped_in_csv_file_names(tmp_path):
    results = make_results_with_mixed_shapes()
    with pytest.raises(ValueError, match="'visits' and 'Visits' would share a file"):
        jc.save_csv(results.rename(spectrum="Visits"), tmp_path / "out.csv")
    jc.save_csv(results.rename(visits="../λ: 5%", spectrum="=x"), tmp_path / "out.csv")
    file_names = {path.name for path in tmp_path.iterdir()}
    assert file_names == {"out.csv", "out...%2Fλ%3A 5%25.csv", "out.=x.csv"}
    assert pandas.read_csv(tmp_path / "out.=x.csv").columns[-1] == "'=x"
