"""64-bit mode and differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, PointMass

import jaxchaos as jc
from jaxchaos.backend.jobs import run_to_completion
from jaxchaos.sweeps.batches import BatchJob
from jaxchaos.sweeps.layout import BatchLayout
from jaxchaos.training.budget import Budget
from jaxchaos.training.loop import Loop
from jaxchaos.training.probes import as_probes

OTHER_WIRINGS = [
    jc.Random("normal"),
    jc.Ring(),
    jc.SmallWorld(),
    jc.SmallWorld(neighbours=2),
    jc.Diagonals(),
    jc.Orthogonal(),
    jc.GivenMatrix(np.eye(120, k=1), scaled=False),
]


@pytest.mark.parametrize(
    ("wiring", "units"),
    [
        (jc.Random(), 120),
        *(pytest.param(wiring, 120, marks=pytest.mark.slow) for wiring in OTHER_WIRINGS),
        pytest.param(jc.Random(), 1008, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_every_wiring_traces_in_64_bit_mode_unbatched_and_batched(wiring, units, x64):
    reservoir = jc.Reservoir(units, wiring=wiring)

    def step(weights, activity):
        return reservoir.step(weights, activity, jnp.ones(2))

    weights = jax.eval_shape(lambda: reservoir.build(KEY, inputs=2))
    batched_weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct((8, *x.shape), x.dtype), weights)
    activity, batched_activity = np.zeros(units), np.zeros((8, units))
    for function, args in [
        (step, (weights, activity)),
        (jax.vmap(step, (None, 0)), (weights, batched_activity)),
        (jax.vmap(step), (batched_weights, batched_activity)),
    ]:
        assert jax.eval_shape(function, *args).dtype == np.float64


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        pytest.param(jc.ChaoticQ(), jc.GridWorld(), marks=pytest.mark.slow),
        pytest.param(jc.SelfTuningChaoticQ(), jc.CartPole(), marks=pytest.mark.slow),
        pytest.param(jc.RandomVectorQ(), jc.GridWorld(), marks=pytest.mark.slow),
        pytest.param(jc.NetworkQ(), jc.CartPole(), marks=pytest.mark.slow),
        pytest.param(jc.FisherEigen(), jc.GridWorld(), marks=pytest.mark.slow),
        (jc.TabularQ(), jc.GridWorld()),
        pytest.param(jc.LeastSquaresQ(), jc.CartPole(), marks=pytest.mark.slow),
        pytest.param(jc.LeastSquaresQ(), jc.GridWorld(), marks=pytest.mark.slow),
        pytest.param(jc.ChaoticActorCritic(), PointMass(), marks=pytest.mark.slow),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_default_agent_traces_in_64_bit_mode_over_seeds_and_configurations(agent, env, x64):
    loop = Loop(agent, env, budget := Budget(episodes=3), as_probes(None, budget), end_mode="keep")
    swept_values, seeds = {"agent.discount": np.full(4, 0.9)}, np.arange(2, dtype=np.int32)
    job = BatchJob(loop, swept_values, seeds, 2, np.ones(4, bool), BatchLayout(2, 4, 4))
    assert jax.eval_shape(run_to_completion, job).values["episode_return"].dtype == np.float64


@pytest.mark.slow
def test_gain_sweep_has_64_bit_accuracy(x64):
    def measure_product_error(run):
        recurrent, activity = run.weights.features.recurrent, run.agent_state.activity
        return jnp.abs(recurrent.matvec(activity) - activity @ recurrent.matrix).max()

    grid = {"gain": np.linspace(0.5, 2, 16).tolist()}
    agent, env = jc.ChaoticQ(units=104), jc.GridWorld()
    results = jc.sweep(agent, env, grid=grid, steps=20, measure=measure_product_error)
    assert results["episode_return"].dtype == np.float64
    assert (results["measure"] < 1e-13).all()


def sum_q_values(learning_rate):
    return jc.train(jc.TabularQ(learning_rate), jc.Centering(), KEY, steps=30).agent_state.q.sum()


def record_scaled_reward(scale):
    record = {"scaled": lambda step: scale * step.now.reward}
    return jc.train(jc.TabularQ(), jc.Centering(), KEY, steps=3, record=record).records["scaled"][0]


@pytest.mark.parametrize(
    "differentiate",
    [
        jax.grad(sum_q_values),
        pytest.param(jax.grad(jax.jit(sum_q_values)), marks=pytest.mark.slow),
        pytest.param(
            jax.jit(jax.grad(lambda x: jax.vmap(sum_q_values)(x * jnp.ones(2)).sum())),
            marks=pytest.mark.slow,
        ),
        pytest.param(jax.grad(record_scaled_reward), marks=pytest.mark.slow),
    ],
    ids=["grad", "grad_of_jit", "jit_of_grad_of_vmap", "closure"],
)
def test_reverse_mode_through_train_raises_an_error_that_names_jacfwd(differentiate):
    with pytest.raises(ValueError, match="use jax.jacfwd"):
        differentiate(0.1)


@pytest.mark.slow
def test_jacfwd_through_a_batch_of_runs_matches_finite_differences(x64):
    def compute_values(offset):
        values = jax.vmap(sum_q_values)(offset + jnp.array([0.1, 0.1 + 1e-6, 0.1 - 1e-6]))
        return values, values

    derivatives, values = jax.jacfwd(compute_values, has_aux=True)(0.0)
    expected = float(values[1] - values[2]) / 2e-6
    assert expected != 0
    assert float(derivatives[0]) == pytest.approx(expected, rel=1e-5)
