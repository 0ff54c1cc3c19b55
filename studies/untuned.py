"""`LeastSquaresQ` at its defaults, on the tasks that it was tuned on and on those held out.

python -m studies.untuned
"""

import numpy as np

import jaxchaos as jc
from studies.classic_tasks import HELD_OUT_TASKS, TUNING_TASKS
from studies.report import parse_options, print_row

SEED_COUNTS = {**dict.fromkeys(TUNING_TASKS, 32), **dict.fromkeys(HELD_OUT_TASKS, 10)}


def compute_scores(config, seed_count, is_quick):
    """Return each seed's score. A diverged run gets the worst possible score."""
    budget = {k: x // 20 if is_quick and k != "record" else x for k, x in config.budget.items()}
    results = jc.sweep(
        jc.LeastSquaresQ(), config.make_env(), seeds=seed_count, measure=config.score_fn, **budget
    )
    worst_score = np.inf if config.minimize else -np.inf
    return np.where(results["diverged"], worst_score, results["measure"])


def main():
    configs = TUNING_TASKS | HELD_OUT_TASKS
    args = parse_options(__doc__, parts=configs)
    for title, group in (("Tuned on", TUNING_TASKS), ("Held out", HELD_OUT_TASKS)):
        print_row(
            title, "Budget", "Goal", "Median", "Worst decile", "Seeds at the goal", is_header=True
        )
        for name in (name for name in args.parts if name in group):
            config, sign = group[name], -1 if group[name].minimize else 1
            scores = compute_scores(config, 2 if args.quick else SEED_COUNTS[name], args.quick)
            worst_decile = sign * np.quantile(sign * scores, 0.1, method="lower")
            success_count = np.sum(sign * scores >= sign * config.target_score - 1e-4)
            unit = "steps" if "steps" in config.budget else "episodes"
            has_target = not np.isnan(config.target_score)
            print_row(
                name,
                f"{config.budget[unit]:,} {unit}",
                f"{config.target_score:g}" if has_target else "",
                f"{np.median(scores):.4g}",
                f"{worst_decile:.4g}",
                f"{success_count} of {len(scores)}" if has_target else "",
            )


if __name__ == "__main__":
    main()
