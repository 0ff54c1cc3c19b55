"""Command-line options, Markdown tables and figures for the studies."""

import argparse
from pathlib import Path

import jaxchaos as jc


def parse_options(description, parts=()):
    """Parse the command line. `--quick` is a smoke test, whose results are imprecise."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("docs/figures"), help="figure directory")
    parser.add_argument("--quick", action="store_true", help="use a few seeds and short runs")
    if parts:
        parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    return parser.parse_args()


def print_row(*cells, is_header=False):
    """Print a row of a Markdown table."""
    print("\n" * is_header + "| " + " | ".join(map(str, cells)) + " |", flush=True)
    if is_header:
        print("|---" * len(cells) + "|")


def format_estimate(results, score, digits=3, minimize=None):
    """Format one configuration's median over seeds, its 95% interval and its failure counts."""
    return format_summary(jc.summary(results, score, minimize=minimize), digits)


def format_summary(table, digits=3):
    """Format the first row of a table from `summary`, `compare` or `select_best`."""
    statistics = table.iloc[0]
    text = "{} [{}, {}]".format(*(format_number(x, digits) for x in statistics))
    counts = statistics.filter(["diverged", "faulted", "unfinished", "unscored"])
    return ", ".join([text, *(f"{count:.0f} {label}" for label, count in counts.items() if count)])


def compute_median(results, score, minimize=None):
    return jc.summary(results, score, minimize=minimize)["median"].item()


def format_number(x, digits=3):
    return f"{float(f'{x:.{digits}g}'):,.0f}" if abs(x) >= 100 else f"{x:.{digits}g}"


def create_figure(row_count, column_count, width=4.6, height=3.2):
    from matplotlib.figure import Figure

    figure = Figure((width * column_count, height * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count)


def save_figure(figure, output_directory, name):
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / f"{name}.png", dpi=90)
