"""Parsing the text maps of `GridWorld`, and the transitions on them."""

import csv
import io
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, record_steps
from hypothesis import assume, given, strategies as st

import jaxchaos as jc
from jaxchaos.analysis.exact import get_task_at

CANONICAL_MAP = "S.#.\n.*.G\nS..G\n"
TEXT_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text + "\n\t\n",
    "indented": lambda text: "".join("  \t" + line for line in text.splitlines(True)),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no newline": str.rstrip,
    "lower case": str.lower,
    "spaced": lambda text: "\n".join(" ".join(line) for line in text.splitlines()),
    "tabbed": lambda text: "\n".join("\t".join(line) for line in text.splitlines()),
    "frozen lake": lambda text: text.replace(".", "F").replace("*", "H"),
    "byte order mark": lambda text: "\ufeff" + text,
}


def get_cells(world):
    return world.map.cells.tolist()


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_reads_file_in_each_text_variant(variant, tmp_path):
    (tmp_path / "map").write_bytes(TEXT_VARIANTS[variant](CANONICAL_MAP).encode())
    world = jc.GridWorld.from_file(tmp_path / "map")
    assert get_cells(world) == [[4, 0, 1, 0], [0, 3, 0, 2], [4, 0, 0, 2]]
    assert world.map.starts.tolist() == [0, 8]
    assert world.rotate_every is None


@st.composite
def draw_map(draw):
    height, width = draw(st.integers(1, 6)), draw(st.integers(2, 6))
    symbols = draw(
        st.lists(st.sampled_from(".....#*"), min_size=height * width, max_size=height * width)
    )
    start, goal = draw(st.permutations(range(height * width)))[:2]
    symbols[start], symbols[goal] = "S", "G"
    return ["".join(symbols[i * width : (i + 1) * width]) for i in range(height)]


def compute_goal_distances(rows):
    """Return each cell's distance to the goal, by Bellman-Ford relaxation."""
    open_cells = {(i, j) for i, row in enumerate(rows) for j, c in enumerate(row) if c in ".S"}
    distance = np.where(np.array([list(row) for row in rows]) == "G", 0, np.inf)
    for _, (i, j) in itertools.product(range(distance.size), open_cells):
        neighbors = np.pad(distance, 1, constant_values=np.inf)[i : i + 3, j : j + 3].ravel()[1::2]
        distance[i, j] = 1 + neighbors.min()
    return distance


@given(draw_map())
def test_distances_match_bellman_ford_or_map_is_rejected(rows):
    expected = compute_goal_distances(rows).ravel()
    if np.isinf(expected["".join(rows).index("S")]):
        with pytest.raises(ValueError, match="unreachable"):
            jc.GridWorld.from_text(rows)
    else:
        np.testing.assert_array_equal(jc.GridWorld.from_text(rows).shortest_paths, expected)


@given(draw_map(), st.lists(st.sampled_from(list(TEXT_VARIANTS)), unique=True))
def test_combined_text_variants_give_same_cells(rows, variants):
    assume(np.isfinite(compute_goal_distances(rows).ravel()["".join(rows).index("S")]))
    assume("tabbed" not in variants or ("spaced" not in variants and "." in "".join(rows)))
    text = "\n".join(rows) + "\n"
    for variant in sorted(variants, key=["spaced", "tabbed", "blank lines", *TEXT_VARIANTS].index):
        text = TEXT_VARIANTS[variant](text)
    assert get_cells(jc.GridWorld.from_text(text)) == get_cells(jc.GridWorld.from_text(rows))


@given(st.text('SG.#*x \n\t\r,;"', max_size=20))
def test_arbitrary_text_is_parsed_or_raises_value_error(text):
    try:
        world = jc.GridWorld.from_text(text)
    except ValueError as error:
        assert any(word in str(error) for word in ("line", "map", "unreachable"))  # noqa: PT017
    else:
        assert world.spec.states >= sum(map(text.count, "SG.#*"))


@pytest.mark.parametrize(
    "header", ["type octile\nheight 2\nwidth 4\nmap\n", "WIDTH 4\r\nHeight  2 \r\nmap\r\n"]
)
def test_reads_moving_ai_format(header):
    world = jc.GridWorld.from_text(header + ".G@O\nS.TW\n", start=(0, 0), goal=[(1, 1)])
    assert get_cells(world) == [[4, 0, 1, 1], [0, 2, 1, 1]]


def test_reads_custom_legend():
    legend = {"a": "start", "A": "goal", "█": "wall", " ": "floor"}
    assert get_cells(jc.GridWorld.from_text("\n    a █\n    █\n      A", legend=legend)) == [
        [4, 0, 1],
        [1, 0, 0],
        [0, 0, 2],
    ]
    digits = {"0": "floor", "1": "wall"}
    assert get_cells(jc.GridWorld.from_text("0 0 1", legend=digits, start=(0, 0), goal=(0, 1))) == [
        [4, 2, 1]
    ]


SPACE_FLOOR_LEGEND = {"A": "start", "B": "goal", "#": "wall", " ": "floor"}


def format_map(world):
    return ["".join(".#G*S"[kind] for kind in row) for row in get_cells(world)]


@pytest.mark.parametrize(
    ("text", "legend", "expected"),
    [
        ("A  \n   \n  B", SPACE_FLOOR_LEGEND, "S.. ... ..G"),
        ("A\n\n  B\n", SPACE_FLOOR_LEGEND, "S.. ... ..G"),
        ("    \n A  \n  B \n    ", SPACE_FLOOR_LEGEND, ".... .S.. ..G. ...."),
        (["", " A ", " B "], SPACE_FLOOR_LEGEND, ".S. .G."),
        ("A#     \n B", SPACE_FLOOR_LEGEND, "S# .G"),
        ("\n    A #\n\n      B\n    ", SPACE_FLOOR_LEGEND, "S.# ... ..G"),
        ("    A #\n      B\n    ", SPACE_FLOOR_LEGEND, "S.# ..G"),
        (["\tA #", "\t  B"], SPACE_FLOOR_LEGEND, "S.# ..G"),
        ("S  \n   \n  G", None, "S.. ... ..G"),
        ("S G\n# #", None, "SG ##"),
        ("#####\n#S G#\n#####", None, "##### #S.G# #####"),
        ("S   G", None, "S...G"),
        ("S\t\t\t\tG\n\t#\t#\t\t", None, "S...G .##.."),
        ("S\t\tG\n\n\t#", None, "S.G ... .#."),
        (",,,\n,S,.,G\n,#,.,.\n,,,\n", None, "S.G #.."),
        ("S,,G\r\r\n,#,\r\r\n", None, "S.G .#."),
        ('"S..",\n"#.G",\n', None, "S.. #.G"),
        ("A,B,\n,,", SPACE_FLOOR_LEGEND | {" ": "wall"}, "SG# ###"),
        ("A;B", {"A": "start", ";": "floor", "B": "goal"}, "S.G"),
    ],
)
def test_parses_whitespace_and_delimiters(text, legend, expected):
    assert format_map(jc.GridWorld.from_text(text, legend=legend)) == expected.split()


@given(
    draw_map(),
    st.sampled_from("\t,;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", " ", "."]),
)
def test_reads_any_map_exported_as_csv(rows, delimiter, quoting, floor):
    assume(np.isfinite(compute_goal_distances(rows).ravel()["".join(rows).index("S")]))
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
        [cell.replace(".", floor) for cell in row] for row in rows
    )
    assert format_map(jc.GridWorld.from_text(file.getvalue())) == rows


def test_file_keeps_blank_first_column(tmp_path):
    (tmp_path / "map").write_text("\n A\n B\n")
    assert format_map(jc.GridWorld.from_file(tmp_path / "map", legend=SPACE_FLOOR_LEGEND)) == [
        ".S",
        ".G",
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("My maze,,\n,,\nS,,G", {}, "line 1 looks like a title"),
        ("\nLevel 1, easy\n\nS..\n..G", {}, "line 2 looks like a title"),
        ("0;1;2\nS;.;G", {}, "line 1 looks like a title or a heading"),
        ("XAB\nXXX", {}, "unknown character 'X'.*legend"),
        (
            "S,.,G\n.,##,.",
            {},
            "line 2, column 2: a cell must contain at most one character, not '##'",
        ),
        ("S,.,G\n.,.", {}, "line 2 has 2 cells, but line 1 has 3"),
        ("S" + " " * 3000 + "\n#" * 3000 + " " * 3000 + "G", {}, "the limit is 4,000,000"),
        ("\nS..\n.G", {}, "line 3 has 2 cells, but line 2 has 3"),
        ("S..\n  .xG", {}, "line 2, column 4: unknown character 'x'"),
        ("S..\n\n..G\n...", {}, "line 2 is blank"),
        ("..G", {}, "no start"),
        ("S..", {}, "no goal"),
        (" \n", {}, "empty"),
        ("S.#G", {}, r"goal at \(row, column\) \(0, 3\).*unreachable"),
        ("S*SG", {}, r"start at \(row, column\) \(0, 0\).*unreachable"),
        ("S..", {"goal": (0, -1)}, r"column of the goal \(0, -1\) must be at least 0"),
        ("S.#", {"goal": (0, 2)}, "on a wall"),
        ("S..", {"goal": 2}, r"must be \(row, column\)"),
        ("SG", {"legend": {"S": "begin"}}, "choose from floor"),
        ("height 3\nwidth 2\nmap\n..", {}, "header gives height 3, but the map's is 1"),
        ("height 1\nwidth 2\nmap\nSG", {}, "no start"),
        (b"SG", {}, "must be text"),
        (["." * 2001] * 2000, {}, "the limit is 4,000,000"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_rejects_invalid_map(text, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.GridWorld.from_text(text, **options)


def test_rejects_file_that_is_not_utf8(tmp_path):
    (tmp_path / "wide.txt").write_text(CANONICAL_MAP, encoding="utf-16")
    with pytest.raises(ValueError, match="wide.txt is not UTF-8"):
        jc.GridWorld.from_file(tmp_path / "wide.txt")


def test_computes_distances_on_million_cells():
    world = jc.GridWorld.from_text(["." * 1000] * 1000, start=(0, 0), goal=(999, 999))
    assert world.shortest_paths[0] == 1998


def test_moving_past_edge_is_collision():
    table = jc.GridWorld.from_text("S..\n..G").transitions()
    assert table.next_state[:5, :, 1].tolist() == [
        [0, 1, 3, 0],
        [1, 2, 4, 0],
        [2, 2, 5, 1],
        [0, 4, 3, 3],
        [1, 5, 4, 3],
    ]
    is_collision = table.next_state[:5, :, 1] == np.arange(5)[:, None]
    np.testing.assert_allclose(table.reward[:5, :, 1][is_collision], -0.1)


def test_action_directions_rotate_counterclockwise():
    world = jc.GridWorld.from_text("G..\n.S.\n...", max_steps=1, rotate_every=2)
    run = record_steps(ConstantAgent(0), world, 10, cell=lambda step: step.now.observation)
    assert run.records["cell"].tolist() == [1, 1, 3, 3, 7, 7, 5, 5, 1, 1]


@pytest.mark.slow
def test_slip_is_equally_likely_to_either_side():
    world = jc.GridWorld.from_text("G..\n.S.\n...", max_steps=1, slip=0.4)
    record = {"is_at_cell": lambda step: step.now.observation == jnp.array([3, 1, 5])}
    run = jc.train(ConstantAgent(0), world, KEY, steps=20_000, record=record)
    np.testing.assert_allclose(run.records["is_at_cell"].mean(0), [0.2, 0.6, 0.2], atol=0.015)


def test_built_in_mazes_have_expected_path_lengths():
    def get_start_distances(env, episode):
        world = get_task_at(env, episode)
        return np.asarray(world.shortest_paths)[world.map.starts].tolist()

    assert get_start_distances(jc.GridWorld(), 0) == [8] * 4
    assert [get_start_distances(jc.blocking_maze(), e) for e in (499, 500)] == [[10], [16]]
    assert [get_start_distances(jc.shortcut_maze(), e) for e in (499, 500)] == [[16], [10]]


def test_default_max_steps_scales_with_distance_to_goal():
    corridor = "S" + "." * 299 + "G"
    assert jc.GridWorld.from_text("S.G").max_steps == 200
    assert jc.GridWorld.from_text(corridor).max_steps == 1200
    assert jc.GridWorld.from_text(corridor, max_steps=7).max_steps == 7
