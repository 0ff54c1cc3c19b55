"""Properties that every built-in agent and task must have.

`CASES` is a covering set: it contains every agent and every task at least once, except `ModelTask`,
which has tests of its own. Each case compiles one batched training program, which the tests of
batching and of hyperparameters share.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    KEY,
    ConstantAgent,
    Lorenz,
    PointMass,
    compile_unoptimized,
    get_type_name,
    skip_llvm_optimization,
)

import jaxchaos as jc
from jaxchaos.backend.jobs import run_to_completion
from jaxchaos.backend.tracing import Program
from jaxchaos.sweeps.batches import BatchJob
from jaxchaos.sweeps.layout import BatchLayout
from jaxchaos.training.budget import Budget
from jaxchaos.training.loop import Loop
from jaxchaos.training.probes import as_probes

STEP_COUNT = 1500

CHAOTIC_Q = jc.ChaoticQ(units=24, density=0.3)
SELF_TUNING_Q = jc.SelfTuningChaoticQ(units=24, density=0.3, layers=2, optimizer=optax.adam)
RANDOM_VECTOR_Q = jc.RandomVectorQ(units=8)
NETWORK_Q = jc.NetworkQ(units=8)
FISHER_EIGEN = jc.FisherEigen(tau_p=1)
TABULAR_Q = jc.TabularQ()
VDBE_Q = jc.TabularQ(exploration=jc.VDBE())
BOLTZMANN_Q = jc.TabularQ(exploration=jc.Boltzmann(0.2, jc.Linear()), schedule=jc.PowerLaw())
LEAST_SQUARES_Q = jc.LeastSquaresQ(units=24, waves=8, megabytes=1)
# With the default `boldness`, the exploration noise would stay at its upper bound in these runs.
ACTOR_CRITIC = jc.ChaoticActorCritic(units=8, landmarks=8, megabytes=1, boldness=1.0)

GRID_WORLD = jc.GridWorld.from_text("S.G\n.#.\nS.*", max_steps=9, rotate_every=2, slip=0.2)
FINITE_MDP = jc.FiniteMDP.from_arrays(
    np.full((3, 2, 3), 1 / 3), [0, 1, 2], [0, 0, 1], start=[0.5, 0.5, 0]
)


def compute_double_well_derivative(x, u):
    return x - x**3 + u


def step_logistic_map(x, r):
    return r * x * (1 - x)


def make_case(agent, env, *values, is_fast=False):
    marks = () if is_fast else pytest.mark.slow
    case_id = f"{get_type_name(agent)}-{get_type_name(env)}"
    return pytest.param(agent, env, *values, id=case_id, marks=marks)


# The agent, the task, which of the two have their float fields varied, and the fields that have no
# effect. The docstring of each such field restricts it to another observation type or wiring, or to
# the control metrics.
CASES = [
    make_case(CHAOTIC_Q, GRID_WORLD, ["agent", "env"], []),
    make_case(SELF_TUNING_Q, jc.CartPole(), ["agent", "env"], ["agent.table_boost"]),
    make_case(RANDOM_VECTOR_Q, jc.blocking_maze(1, max_steps=20), ["agent"], []),
    make_case(NETWORK_Q, jc.TMaze(1), ["agent", "env"], []),
    make_case(FISHER_EIGEN, jc.LogisticControl(), ["agent", "env"], []),
    make_case(BOLTZMANN_Q, jc.Centering(), ["agent", "env"], [], is_fast=True),
    make_case(VDBE_Q, jc.CartPole().boxed(), ["agent"], []),
    make_case(LEAST_SQUARES_Q, jc.CartPole(), ["agent"], ["agent.optimism", "agent.density"]),
    make_case(ACTOR_CRITIC, jc.LorenzControl(), ["agent", "env"], ["agent.density"]),
    make_case(TABULAR_Q, jc.HenonControl(), ["env"], []),
    make_case(TABULAR_Q, jc.MackeyGlassControl(), ["env"], []),
    make_case(NETWORK_Q, jc.LorenzWing(), ["env"], []),
    make_case(
        NETWORK_Q,
        jc.Levels(jc.KuramotoSivashinsky(points=32, actuators=2)),
        ["env"],
        ["env.env.window"],
    ),
    make_case(
        TABULAR_Q, jc.Changing.of(jc.Centering(), "offset", [0, 2], every=10, unit="steps"), [], []
    ),
    make_case(TABULAR_Q, FINITE_MDP, [], []),
    make_case(NETWORK_Q, Lorenz(), [], []),
]
PAIRS = [pytest.param(*case.values[:2], id=case.id, marks=case.marks) for case in CASES]

# `LorenzControl` and `LogisticControl` wrap these tasks, but do not expose all their fields.
FLOW_CONTROL = jc.FlowControl(
    compute_double_well_derivative, jc.Box(-1, 1), 0.1, [[-1, 1]], near=[0], window=0.2
)
MAP_CONTROL = jc.MapControl(step_logistic_map, 3.8, [-0.1, 0.1], [[0, 1]], [[0.1, 0.9]])

# With `PAIRS`, these give each agent every observation type that it supports.
TRACE_ONLY_PAIRS = [
    make_case(CHAOTIC_Q, jc.Levels(PointMass())),
    make_case(SELF_TUNING_Q, jc.TMaze(2)),
    make_case(RANDOM_VECTOR_Q, jc.CartPole()),
    make_case(LEAST_SQUARES_Q, jc.HenonControl(bins=(10, 4))),
    make_case(ACTOR_CRITIC, jc.KuramotoSivashinsky(points=32)),
]


@compile_unoptimized
def train_batch(agent, env):
    """Train two seeds. Float fields are traced arguments, so changing one compiles nothing."""
    keys = jax.random.split(KEY, 2)
    return jax.vmap(lambda key: jc.train(agent, env, key, steps=STEP_COUNT))(keys)


@pytest.mark.parametrize(("agent", "env"), PAIRS)
def test_check_passes(agent, env):
    with skip_llvm_optimization():
        jc.check(agent, env)


@pytest.mark.parametrize(("agent", "env"), PAIRS)
def test_trains_under_jit_and_vmap(agent, env):
    runs = train_batch(agent, env)
    runs.raise_faults()
    assert runs.steps.tolist() == [STEP_COUNT] * 2
    assert runs.episode_return.dtype == np.float32


def assert_curve_dtype(agent, env, dtype):
    run = jax.eval_shape(lambda key: jc.train(agent, env, key, episodes=3), KEY)
    assert (run.episode_return.shape, run.episode_return.dtype) == ((3,), dtype)


@pytest.mark.parametrize(("agent", "env"), TRACE_ONLY_PAIRS)
def test_traces_in_32_bit_mode(agent, env):
    assert_curve_dtype(agent, env, np.float32)


@pytest.mark.parametrize(("agent", "env"), [*PAIRS, *TRACE_ONLY_PAIRS])
def test_traces_in_64_bit_mode(agent, env, x64):
    assert_curve_dtype(agent, env, np.float64)


def run_batch_job(agent, env, seeds, discounts, layout):
    budget = Budget(episodes=3)
    loop = Loop(agent, env, budget, as_probes(None, budget), end_mode="keep")
    job = BatchJob(loop, {"agent.discount": discounts}, seeds, 2, True, layout)
    return run_to_completion(job).values


def train_single_run(agent, env, seeds, discounts):
    return jc.train(agent, env, jax.random.key(seeds[0]), episodes=3).episode_length


def train_seed_batch(agent, env, seeds, discounts):
    return run_batch_job(agent, env, seeds, discounts[0], BatchLayout(4, 1, 1))


def train_grid_batch(agent, env, seeds, discounts):
    return run_batch_job(agent, env, seeds, discounts, BatchLayout(4, 3, 2, 2))


# Reservoir products and table accesses have one implementation per batch layout.
ALL_LAYOUTS = [train_single_run, train_seed_batch, train_grid_batch]


@pytest.mark.parametrize(
    ("agent", "env", "functions"),
    [
        make_case(CHAOTIC_Q, jc.GridWorld(), ALL_LAYOUTS),
        make_case(TABULAR_Q, jc.GridWorld(), ALL_LAYOUTS),
        make_case(SELF_TUNING_Q, jc.GridWorld(), [train_grid_batch]),
        make_case(RANDOM_VECTOR_Q, jc.GridWorld(), [train_grid_batch]),
        make_case(NETWORK_Q, jc.GridWorld(), [train_grid_batch]),
        make_case(FISHER_EIGEN, jc.GridWorld(), [train_seed_batch], is_fast=True),
        make_case(VDBE_Q, jc.GridWorld(), [train_seed_batch]),
        make_case(LEAST_SQUARES_Q, jc.GridWorld(), [train_grid_batch]),
        make_case(ACTOR_CRITIC, PointMass(), [train_seed_batch]),
    ],
)
def test_lowers_for_accelerators_at_full_precision(agent, env, functions):
    program = jax.jit(lambda *args: [function(agent, env, *args) for function in functions])
    exported = jax.export.export(program, platforms=["cuda", "tpu"])(jnp.arange(4), jnp.ones(3))
    module_text = exported.mlir_module()
    assert "xla_cpu" not in module_text
    assert module_text.count("stablehlo.dot_general") == module_text.count("[HIGHEST, HIGHEST]")


def compute_perturbed_value(name, value):
    """Return a different value of the field `name` for which the component remains valid."""
    if name in ("turns", "offset"):  # These are rounded to integers.
        return value + 1
    if name in ("r", "a", "parameter", "sigma", "rho", "beta", "section"):  # Preserve the chaos.
        return 0.99 * value
    return value * {"max_position": 0.01, "decay": 1.01}.get(name, 0.8) or 0.1


def iterate_perturbations(component, path):
    """Yield `(path, copy)` for each float field at any depth, with that field perturbed."""
    for field in dataclasses.fields(component):
        name, value = field.name, getattr(component, field.name)
        if isinstance(value, float):
            replacements = [(f"{path}.{name}", compute_perturbed_value(name, value))]
        elif dataclasses.is_dataclass(value):
            replacements = iterate_perturbations(value, f"{path}.{name}")
        else:
            continue
        for field_path, replacement in replacements:
            yield field_path, dataclasses.replace(component, **{name: replacement})


def to_bytes(tree):
    return b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))


def compute_state_bytes(agent, env):
    runs = train_batch(agent, env)
    runs.raise_faults()
    return to_bytes(runs.agent_state)


def compute_fingerprint(agent, env):
    """Hash the operations of the training program. Unused fields do not affect the hash."""
    return Program(lambda: jc.train(agent, env, KEY, steps=9).agent_state).fingerprint


@pytest.mark.parametrize(
    ("agent", "env", "varied_names", "expected_ignored"),
    [
        *(case for case in CASES if case.values[2]),
        make_case(NETWORK_Q, jc.Levels(FLOW_CONTROL), ["env"], []),
        make_case(TABULAR_Q, MAP_CONTROL.binned(10), ["env"], []),
    ],
)
def test_no_float_field_is_ignored(agent, env, varied_names, expected_ignored):
    original, ignored = {"agent": agent, "env": env}, []
    original_bytes = compute_state_bytes(**original)
    for name in varied_names:
        for path, perturbed in iterate_perturbations(original[name], name):
            arguments = original | {name: perturbed}
            if jax.tree.structure(arguments) == jax.tree.structure(original):
                is_ignored = compute_state_bytes(**arguments) == original_bytes
            else:  # A static field would need a new compilation, so compare the traced programs.
                is_ignored = compute_fingerprint(**arguments) == compute_fingerprint(**original)
            if is_ignored:
                ignored.append(path)
    assert ignored == expected_ignored


@pytest.mark.slow
def test_least_squares_optimism_affects_training_on_integer_observations():
    @compile_unoptimized
    def train_state(optimism):
        agent = dataclasses.replace(LEAST_SQUARES_Q, optimism=optimism)
        return jc.train(agent, jc.TMaze(1), KEY, steps=200).agent_state

    assert to_bytes(train_state(1.0)) != to_bytes(train_state(2.0))


@jc.component
class UnusedFieldAgent(ConstantAgent):
    unused: int = 1


@pytest.mark.parametrize(
    ("agent", "env", "expected_ignored"),
    [
        make_case(CHAOTIC_Q, jc.GridWorld(), []),
        make_case(ConstantAgent(), jc.Centering(), []),
        make_case(ConstantAgent(), jc.CartPole(), []),
        make_case(UnusedFieldAgent(), jc.TMaze(), ["unused"], is_fast=True),
    ],
)
def test_no_integer_or_boolean_field_is_ignored(agent, env, expected_ignored):
    original, ignored = {"agent": agent, "env": env}, []
    original_fingerprint = compute_fingerprint(**original)
    for name, component in original.items():
        for field_name, value in vars(component).items():
            if isinstance(value, int):
                new_value = (not value) if isinstance(value, bool) else value + 1
                perturbed = dataclasses.replace(component, **{field_name: new_value})
                if compute_fingerprint(**original | {name: perturbed}) == original_fingerprint:
                    ignored.append(field_name)
    assert ignored == expected_ignored


@pytest.mark.parametrize("agent", [CHAOTIC_Q, SELF_TUNING_Q], ids=get_type_name)
def test_reservoir_agent_step_uses_no_random_numbers(agent):
    spec, false = GRID_WORLD.spec, jnp.bool(False)
    assert agent.draws(spec) == 0
    timestep = jc.TimeStep(jnp.int32(0), jnp.zeros(()), false, false, ~false, False, None)

    def step(weights):
        return agent.step(weights, agent.init(weights, spec), timestep, jnp.zeros(0))

    assert "random" not in str(jax.make_jaxpr(step)(jax.eval_shape(agent.build, KEY, spec)))
