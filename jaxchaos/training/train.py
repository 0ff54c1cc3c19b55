"""Training and evaluation of a single run, as pure functions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array

from jaxchaos.backend import threefry
from jaxchaos.backend.jobs import CHUNK_LENGTH, CompiledJob, JobRunner, run_to_completion
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.platforms import is_in_library_trace
from jaxchaos.backend.primitives import mark_with_tag, prevent_reverse_mode
from jaxchaos.backend.tracing import call_compiled, is_under_trace
from jaxchaos.core.interfaces import Agent, Task
from jaxchaos.core.interrupts import ensure_interruptible
from jaxchaos.envs.adapters.python_task import find_python_task
from jaxchaos.training.budget import Budget
from jaxchaos.training.host_loop import HostLoop, train_on_host
from jaxchaos.training.job import TrainingJob, require_unbatched_run
from jaxchaos.training.progress import Callback, TrainingMonitor
from jaxchaos.training.run import Run
from jaxchaos.training.seeds import EVALUATION_STREAM


def train(
    agent: Agent,
    env: Task,
    key: Array,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    record: Mapping[str, Any] | None = None,
    start: Run | None = None,
    learn: bool = True,
    greedy: bool = False,
    progress: bool | None = None,
    callback: Callback | None = None,
) -> Run:
    """Train an agent on a task for exactly `episodes` episodes or `steps` steps.

    This is a pure function: under `jax.jit` or `jax.vmap` the whole run is one XLA program. Outside
    them it returns to Python between compiled calls, so Ctrl-C interrupts it. It supports
    forward-mode differentiation only: use `jax.jacfwd` or `jax.jvp`, not `jax.grad`.

    `progress` and `callback` do not affect the result, and are ignored under a JAX transformation.

    A run stops early, with `run.diverged` set, if an output or a TD error is not finite.

    Args:
        agent: The agent to train.
        env: The task (environment).
        key: A single PRNG key. It determines the agent's weights and all random numbers.
        episodes: The budget in episodes, at most 10^8. Pass either this or `steps`.
        steps: The budget in steps, at most 10^9. Curves then have one record for each of at most
            100 windows of consecutive steps.
        record: A dict from names to probes, or to functions of a `Step` whose mean is recorded.
            The results are in `run.records`. None records only episode lengths and returns.
        start: A run to resume. The agent keeps its weights and state and begins a new episode, and
            schedules and task changes continue from that run's clock. None starts a new agent.
        learn: If False, the agent's learned parameters and the clock are frozen. Default: True.
        greedy: If True, exploration is disabled. Default: False.
        progress: Whether to show a progress bar with the recent return. By default it is shown in
            terminals and notebooks, unless the run takes under a second or has only one episode.
        callback: A function that receives a dict of Python numbers after about every 1% of the
            budget or every second, and at the end. "step" and "episode" are counts that continue
            from `start`, and "progress" is the elapsed fraction of the budget. "episode_return"
            and "episode_length" are means over the episodes that ended since the previous call.
            If none did, they keep their values, which are initially NaN.

    Returns:
        A `Run` with the final agent state and curves of shape `(episodes,)` or `(windows,)`.

    Raises:
        ValueError: If an argument is invalid or the run has a fault, such as an action out of
            range. Under `jax.jit` or `jax.vmap`, call `run.raise_faults()` on the result instead.
        TypeError: If an argument has the wrong type, or `agent` or `env` violates its interface.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> run.episode_length.shape, bool(run.diverged)
        ((20,), False)
    """
    if progress not in (None, False, True):
        raise TypeError(f"progress must be True, False or None, not {progress!r}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of a dict of metrics, not {callback!r}")
    job = TrainingJob.from_arguments(
        agent, env, key, Budget(episodes, steps), record, start, learn=learn, greedy=greedy
    )
    return _run_job(job, progress, callback)


def evaluate(
    run: Run,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    greedy: bool = True,
    env: Task | None = None,
    key: Array | None = None,
    record: Mapping[str, Any] | None = None,
) -> Run:
    """Run a trained agent with learning frozen.

    The clock is fixed at the last step of training, so schedules and changing tasks keep their
    final values. Like `train` this is a pure function, which the `measure` of a `sweep` can call.

    Args:
        run: A single trained run, not a batch.
        episodes: The budget in episodes. If this and `steps` are None, it is 100.
        steps: The budget in steps, instead of `episodes`.
        greedy: If False, the agent explores as it did at the end of training. Default: True.
        env: A task with the same observation and action sizes as `run.env`. None means `run.env`.
        key: A single PRNG key. None derives one from `run.key`, independent of training.
        record: Probes, as in `train`. None records only episode lengths and returns.

    Returns:
        A `Run` with the curves of the evaluation, of shape `(episodes,)` or `(windows,)`.

    Raises:
        ValueError: If the sizes of `env` differ from those of `run.env`, or the run has a fault.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> jc.evaluate(run).episode_length.shape
        (100,)
    """
    return _run_job(make_evaluation_job(run, episodes, steps, greedy, env, key, record))


def make_evaluation_job(
    run: Run,
    episodes: int | None,
    steps: int | None,
    greedy: bool,
    env: Task | None,
    key: Array | None,
    record: Mapping[str, Any] | None = None,
) -> TrainingJob:
    require_unbatched_run("run", run)
    return TrainingJob.from_arguments(
        agent=run.agent,
        env=run.env if env is None else env,
        key=threefry.fold_in(run.key, EVALUATION_STREAM) if key is None else key,
        budget=Budget(100 if episodes is None and steps is None else episodes, steps),
        record=record,
        start=run,
        learn=False,
        greedy=greedy,
    )


@ensure_interruptible()
def _run_job(
    job: TrainingJob, progress: bool | None = False, callback: Callback | None = None
) -> Run:
    if is_under_trace(job):
        run = _run_as_single_program(job)
    else:
        run_from_python = _run_on_host if find_python_task(job.loop.env) else _run_in_chunks
        with TrainingMonitor(job.loop, progress, callback) as monitor:
            run = run_from_python(job, monitor)
    if is_concrete(status := run.status):
        run.raise_faults()
    else:
        status = mark_with_tag(status, run.messages)  # A sweep collects faults inside `measure`.
    return dataclasses.replace(run, agent=job.loop.agent, env=job.loop.env, status=status)


def _run_in_chunks(job: TrainingJob, monitor: TrainingMonitor) -> Run:
    if "tracer" in (compiled_job := CompiledJob(job)).unhashable_inputs:
        return _run_as_single_program(job)  # A user's function closes over a tracer of `vmap`.
    runner = JobRunner(compiled_job, job)
    if not monitor.is_active:
        return runner.run_to_end()
    return runner.run_to_end(
        lambda progress: monitor.report_carry(runner.state, is_finished=progress >= 1),
        monitor.progress_per_call,
    )


def _run_on_host(job: TrainingJob, monitor: TrainingMonitor) -> Run:
    def report_iteration(host_loop: HostLoop) -> None:
        is_due = host_loop.is_finished or host_loop.iteration % CHUNK_LENGTH == 1
        if monitor.is_active and (is_due or monitor.is_overdue):
            monitor.report_carry(host_loop.read_carry(), host_loop.is_finished)

    run, error = train_on_host(job, report_iteration)
    if error:
        raise error
    return run


def _run_as_single_program(job: TrainingJob) -> Run:
    loop = dataclasses.replace(job.loop, end_mode="keep")  # The caller may batch the program.
    run = call_compiled(run_to_completion, dataclasses.replace(job, loop=loop))
    if is_in_library_trace():  # Add no operations: stores hash the enclosing program.
        return run
    names = ("agent_state", "episode_length", "episode_return", "records")
    return dataclasses.replace(
        run, **{name: prevent_reverse_mode(getattr(run, name)) for name in names}
    )
