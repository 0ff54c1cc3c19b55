"""The `jaxchaos` command: argument parsing, signal handling and exit statuses."""

import argparse
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jaxchaos

STARTER_DIRECTORY = Path(__file__).parent


def run_console_script() -> int:
    """Run `main` with a SIGINT handler that no import, trace or compilation can suppress."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_interrupt)
    return main()


def _handle_interrupt(*_: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.write(2, b"jaxchaos: interrupted; run the same command to resume\n")
    if not multiprocessing.active_children():
        os._exit(130)  # All writes are atomic. An exception could crash JAX during its import.
    sys.stderr = io.StringIO()
    threading.Timer(1, os._exit, [130]).start()  # The timeout for stopping the worker processes.
    raise SystemExit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    parser = argparse.ArgumentParser(prog="jaxchaos", description=jaxchaos.__doc__)
    parser.add_argument("--version", action="version", version=jaxchaos.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run or resume an experiment")
    run.add_argument(
        "experiment",
        nargs="?",
        type=Path,
        help="a TOML file (default: the reservoir paper's experiment)",
    )
    run.add_argument(
        "--out",
        type=Path,
        help="the output directory (default: results, or NAME-results beside NAME.toml)",
    )
    commands.add_parser("starter", help="print a commented experiment file").add_argument(
        "paper",
        nargs="?",
        default="chaotic",
        choices=sorted(path.stem for path in STARTER_DIRECTORY.glob("*.toml")),
        help="the paper whose experiment to print (default: chaotic)",
    )
    play = commands.add_parser("play", help="evaluate a saved agent, and animate an episode")
    play.add_argument("agent", type=Path, help="a file that run or save_run wrote")
    play.add_argument(
        "--episodes", type=int, default=20, help="the number of evaluation episodes (default: 20)"
    )
    play.add_argument(
        "--explore", action="store_true", help="explore as at the end of training (default: greedy)"
    )
    play.add_argument(
        "--task", type=Path, help="an experiment file whose task replaces the agent's own"
    )
    play.add_argument("--out", type=Path, help="the GIF file to write (default: beside the agent)")
    _add_fit_arguments(commands.add_parser("fit", help="fit a model to a log in a CSV file"))

    try:
        for text in _run_subcommand(parser.parse_args(arguments)):
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print("jaxchaos:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


def _add_fit_arguments(fit: argparse.ArgumentParser) -> None:
    column_list: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    fit.add_argument("log", type=Path, help="a delimited UTF-8 text file with a header line")
    fit.add_argument("--outputs", required=True, help="the measured columns", **column_list)
    fit.add_argument("--inputs", default=[], help="the columns that drive them", **column_list)
    sampling = fit.add_mutually_exclusive_group()
    sampling.add_argument("--time", metavar="COLUMN", help="the column of times or timestamps")
    sampling.add_argument(
        "--dt", type=float, help="the sampling interval, if there is no --time (default: 1)"
    )
    fit.add_argument(
        "--feedthrough",
        action="store_true",
        help="let an output depend on the input of its own row; not for closed-loop logs",
    )
    fit.add_argument(
        "--exponents", type=int, default=2, help="the number of Lyapunov exponents (default: 2)"
    )
    fit.add_argument("--seed", type=int, default=0, help="the reservoir's seed (default: 0)")
    fit.add_argument(
        "--decimal", choices=["point", "comma"], help="the decimal mark (default: inferred)"
    )
    fit.add_argument(
        "--date-order",
        choices=["day-first", "month-first", "year-first"],
        help="the order of the fields in a date such as 01/02/03 (default: inferred)",
    )
    fit.add_argument(
        "--missing",
        nargs="+",
        action="extend",
        default=[],
        metavar="TEXT",
        help="further texts or numbers that mark a missing value, such as -9999",
    )
    fit.add_argument(
        "--out", type=Path, help="the output directory (default: NAME-model beside NAME.csv)"
    )


def _run_subcommand(options: argparse.Namespace) -> Iterable[str]:
    """Return the subcommand's output. Imports are local, so that `starter` does not load JAX."""
    if options.command == "starter":
        return [(STARTER_DIRECTORY / f"{options.paper}.toml").read_text(encoding="utf-8").rstrip()]
    if options.command == "play":
        from jaxchaos.cli.play import play_agent

        return play_agent(
            options.agent, options.out, options.episodes, not options.explore, options.task
        )
    if options.command == "fit":
        from jaxchaos.cli.fit import fit_log

        return fit_log(options)
    from jaxchaos.cli.run import run_experiment

    if path := options.experiment:
        return run_experiment(path, options.out or path.with_name(f"{path.stem}-results"))
    return run_experiment(STARTER_DIRECTORY / "chaotic.toml", options.out or Path("results"))
