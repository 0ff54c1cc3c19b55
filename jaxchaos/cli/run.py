"""`jaxchaos run`: run an experiment file, and write its report."""

import shlex
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import jaxchaos
from jaxchaos.cli.outputs import OutputDirectory
from jaxchaos.cli.ranking import Ranking
from jaxchaos.cli.reader import read_experiment

_AGENT_FILE = "best-agent.npz"
_OUTPUT_FILES = ("results.nc", "results.csv", "learning-curves.png", "scores.png", _AGENT_FILE)


def run_experiment(experiment_path: Path, output_path: Path) -> Iterator[str]:
    """Run or resume the experiment, and yield each section of output when it is available."""
    start_time = time.perf_counter()
    arguments = read_experiment(experiment_path)
    score = arguments.pop("score")
    is_search = "space" in arguments
    output = OutputDirectory(output_path, _OUTPUT_FILES + (("trials.csv",) if is_search else ()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs met a fault")  # The table lists the faults.
        if is_search:
            search = jaxchaos.tune(
                **arguments, score=score, minimize=bool(score.minimize), store=output.store_path
            )
        results = (
            search.results if is_search else jaxchaos.sweep(**arguments, store=output.store_path)
        )

    # Importing matplotlib is slow, so training starts first.
    from jaxchaos.cli import plots, report

    ranking = Ranking(results, score)
    if is_search:
        trials = search.trials.sort_values(["failed", "score"], ascending=[True, search.minimize])
        best_rows = [list(arguments["agent"]).index(name) for name in trials["agent"].unique()]
        tuning_seeds = search.seeds
        arguments["points"] = [{"agent": name, **fields} for name, fields in search.best.items()]
    else:
        best_rows = ranking.select_best_rows()
        tuning_seeds = results["seed"][ranking.tuning_seeds].values.tolist()

    # HDF5 crashes the process when a write to disk fails, so the file is serialised in memory.
    output.write_file("results.nc", lambda x: x.write_bytes(results.to_netcdf(engine="h5netcdf")))
    output.write_file(
        "results.csv", lambda x: jaxchaos.save_csv(report.build_run_table(ranking), x)
    )
    if is_search:
        output.write_file("trials.csv", lambda x: jaxchaos.save_csv(search.trials, x))
    sections = [
        report.format_table(ranking),
        report.format_summary(ranking, best_rows, tuning_seeds),
        report.format_training_comparison(ranking, best_rows, tuning_seeds),
    ]
    yield "\n\n".join(filter(None, sections))

    figure = plots.plot_curves(ranking, best_rows)
    output.write_file("learning-curves.png", lambda x: figure.savefig(x, format="png", dpi=110))
    figure = (
        plots.plot_trials(search, ranking) if is_search else plots.plot_scores(ranking, best_rows)
    )
    output.write_file("scores.png", lambda x: figure.savefig(x, format="png", dpi=110))
    if best_rows:
        best_run = ranking.select_best_run(best_rows[0])
        try:
            run = jaxchaos.trained(
                arguments["agent"],
                arguments["env"],
                best_run,
                grid=arguments.get("grid"),
                points=arguments.get("points"),
            )
        except RuntimeError as error:  # For example, if a simulator is not deterministic.
            yield f"\nThe best agent could not be retrained, so it is not saved: {error}"
        else:
            output.write_file(_AGENT_FILE, lambda x: jaxchaos.save_run(run, x))
    if _AGENT_FILE not in output.written_names:
        output.remove_file(_AGENT_FILE)
    seconds = time.perf_counter() - start_time
    yield f"\nWrote {', '.join(output.written_names)} to {output_path} in {seconds:.0f} s."
    if _AGENT_FILE in output.written_names:
        command = shlex.join(["jaxchaos", "play", str(output_path / _AGENT_FILE)])
        yield f"To animate the best run, that of seed {best_run['seed'].item()}: {command}"
