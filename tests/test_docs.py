"""Check the manual's links and API coverage. `-m docs` runs its code, notebooks and studies."""

import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxchaos as jc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
CODE_BLOCK_PATTERN = re.compile(
    r"(?<!<!-- not run -->\n)^```(python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL
)

# For each study's arguments: its figure count, and the bounds on the first number of some rows.
STUDIES = {
    "reservoir_paper": (
        3,
        {"Length, episodes 1-20": (80, 200), "Length, episodes 451-500": (8, 20)},
    ),
    "self_adjusting_paper": (2, {"100,000 steps": (3.9, 4.5), "none": (100, 130)}),
    "edge_of_chaos": (2, {"451-500": (-0.05, 0.08), "0.04": (100, 100)}),
    "untuned --parts CliffWalking": (0, {"CliffWalking | 20,000 steps | -13": (-17, -13)}),
    "chaos_control --parts learned KS-8": (0, {"KS-8 | 200,000": (-800, -100)}),
    "self_tuning --parts ours": (0, {"Default map: excess steps": (4000, 12_000)}),
    "identification_benchmarks --parts lorenz": (
        0,
        {
            "Lorenz, float32: valid Lyapunov times": (8, 14),
            "Lorenz, float32: exponent 1": (0.85, 0.96),
        },
    ),
    "league --parts t-maze": (0, {"`SelfTuningChaoticQ`": (0.7, 1), "`FisherEigen`": (0.3, 0.7)}),
}


def read_text(path):
    return path.read_text(encoding="utf-8")


def format_relative_path(path):
    return path.relative_to(ROOT).as_posix()


def run_python(*arguments, cwd):
    """Run the interpreter in a subprocess, assert that it succeeds, and return its stdout."""
    process = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def list_anchors(page):
    """Return the anchors of a page's headings and generated API entries."""
    text = re.sub(r"^```.*?^```", "", read_text(page), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return anchors + re.findall(r"^::: (.+)", text, re.MULTILINE)


@pytest.fixture
def shared_compilation_cache(tmp_path_factory, monkeypatch):
    """Give every subprocess of this test session the same JAX persistent compilation cache."""
    session_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has a subdirectory of the session's.
        session_directory = session_directory.parent
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(session_directory / "compilation-cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Source locations slow lowering.


def test_api_reference_lists_each_public_name_once():
    text = "\n".join(map(read_text, ROOT.glob("docs/reference/api/*.md")))
    entry_counts = collections.Counter(re.findall(r"^::: jaxchaos\.(.+)", text, re.MULTILINE))
    public_names = [name for name in jc.__all__ if name != "plot"]
    public_names += [f"plot.{name}" for name in jc.plot.__all__]
    assert {name: entry_counts[name] for name in public_names} == dict.fromkeys(public_names, 1)


def test_relative_links_resolve_to_files_and_anchors():
    """The site build checks neither the README, the notebooks, nor paths in the repository."""
    links = [
        (source, path, anchor)
        for source in [*PAGES, *NOTEBOOKS]
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w.-]+))?\)", read_text(source))
    ]
    assert len(links) > 20
    broken_links = []
    for source, path, anchor in links:
        target = source.parent / path if path else source
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append((format_relative_path(source), path, anchor))
    assert broken_links == []


@pytest.mark.docs
@pytest.mark.usefixtures("shared_compilation_cache")
@pytest.mark.parametrize(
    "page", [x for x in PAGES if CODE_BLOCK_PATTERN.search(read_text(x))], ids=format_relative_path
)
def test_page_code_runs(page, tmp_path):
    code_blocks = collections.defaultdict(list)
    for language, code in CODE_BLOCK_PATTERN.findall(read_text(page)):
        code_blocks[language].append(code)
    (tmp_path / "maze.txt").write_text("S..\n.#G\n")
    (tmp_path / "page.py").write_text("\n".join(code_blocks["python"]), encoding="utf-8")
    run_python("page.py", cwd=tmp_path)
    for index, code in enumerate(code_blocks["toml"]):
        (tmp_path / f"{index}.toml").write_text(code, encoding="utf-8")
        assert "Wrote" in run_python("-m", "jaxchaos", "run", f"{index}.toml", cwd=tmp_path)


@pytest.mark.docs
@pytest.mark.usefixtures("shared_compilation_cache")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=format_relative_path)
def test_notebook_runs_and_displays_image(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.docs
@pytest.mark.usefixtures("shared_compilation_cache")
@pytest.mark.parametrize("study", STUDIES)
def test_quick_study_approximates_published_results(study, tmp_path):
    expected_figure_count, row_bounds = STUDIES[study]
    stdout = run_python("-m", *f"studies.{study} --quick --out".split(), str(tmp_path), cwd=ROOT)
    for title, (low, high) in row_bounds.items():
        match = re.search(rf"^\| {re.escape(title)} \|[a-z ]*(-?[\d,.]+)", stdout, re.MULTILINE)
        assert low <= float(match[1].replace(",", "")) <= high, title
    assert len(list(tmp_path.glob("*.png"))) == expected_figure_count


@pytest.mark.docs
@pytest.mark.usefixtures("shared_compilation_cache")
def test_forecasting_study_approximates_its_lorenz_row(tmp_path):
    """The study itself needs a data file and reservoirpy, so this runs one of its fits."""
    code = """
import pathlib, sys
from studies.benchmarks.forecasting import LORENZ
from studies.identification_flows import load_problem, score_jaxchaos
problem = load_problem("Lorenz", "first", 0, {"Lorenz": LORENZ}, pathlib.Path(sys.argv[1]))
print(*score_jaxchaos(lambda seed: problem, 0).values())
"""
    valid_time, exponent = map(float, run_python("-c", code, str(tmp_path), cwd=ROOT).split())
    assert 3 < valid_time < 6
    assert exponent == pytest.approx(0.906, rel=0.1)
