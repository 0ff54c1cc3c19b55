"""Errors that `check` and `train` raise for an agent or task that violates its interface."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, skip_llvm_optimization

import jaxchaos as jc

NUMPY_GENERATOR = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _unoptimized_compilation():
    with skip_llvm_optimization():
        yield


def make_custom(base, **methods):
    """Return an instance of a subclass of `base`, named `Custom`, that overrides `methods`."""
    return jc.component(type("Custom", (base,), methods | {"__module__": __name__}))()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda agent, state, now, draws: (state + 0.5, 0, True), "dtype of state from int32"),
        (lambda agent, state, now, draws: (state[None], 0, True), r"shape of state from \(\) to"),
        (lambda agent, state, now, draws: ((state, state), 0, True), "changed the structure"),
        (lambda agent, state, now, draws: (state, 7, True), "action 7, outside the range 0 to 3"),
        (lambda agent, state, now, draws: (state, 0.0, True), "a scalar integer as action"),
        (lambda agent, state, now, draws: (state, 0), r"tuple \(state, action, ok\)"),
        (
            lambda agent, state, now, draws: (state + int(NUMPY_GENERATOR.integers(999)), 0, True),
            "is impure",
        ),
        (lambda agent, state, now, draws: setattr(agent, "action", 2), "impure: it assigns in"),
        (lambda agent, state, now, draws: (state, 1 if now.first else 0, True), "cannot be traced"),
        (lambda agent, state, now, draws: (state + 1, 0, True), "while now.learn is False"),
        (
            lambda agent, state, now, draws: (state, jnp.int32(draws[0]), True),
            r"out of bounds.*draws\(spec\)",
        ),
    ],
)
def test_check_reports_invalid_agent_step(step, message):
    agent = make_custom(ConstantAgent, step=lambda self, weights, *args: step(self, *args))
    with pytest.raises(ValueError, match=f"Custom.step.*{message}"):
        jc.check(agent, jc.TMaze())


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("observe", lambda self, state: state + 99, r"returned state \d+, outside the range"),
        ("observe", lambda self, state: state / 2, "a scalar integer"),
        ("step", lambda self, state, *_: (state * 1.0, 0.0, False), "changed the dtype"),
        ("step", lambda self, state, *_: (state, jnp.zeros(2), False), "a scalar as reward"),
        ("step", lambda self, state, *_: (state, jnp.nan, False), "the reward nan"),
        ("reset", lambda self, draws: jnp.int32(draws[0] > draws[1]), "of bounds.*reset_draws"),
        ("spec", lambda self: None, "must be a property"),
    ],
)
def test_check_reports_invalid_task_method(name, method, message):
    with pytest.raises(ValueError, match=message):
        jc.check(ConstantAgent(), make_custom(jc.Centering, **{name: method}))


def test_tabular_agent_on_vector_observations_suggests_binned():
    agent = make_custom(
        ConstantAgent, init=lambda self, weights, spec: jnp.zeros((spec.states, spec.actions))
    )
    with pytest.raises(ValueError, match="Custom.init appears to require spec.states.*Binned"):
        jc.check(agent, jc.CartPole())
    with pytest.raises(TypeError, match="Custom.init appears to require spec.states"):
        jc.train(agent, jc.CartPole(), KEY, steps=1)


def test_non_integer_action_raises_type_error():
    agent = make_custom(ConstantAgent, step=lambda self, weights, state, *_: (state, 0.9, True))
    with pytest.raises(TypeError, match="Custom.step must return a scalar integer as action"):
        jc.train(agent, jc.TMaze(), KEY, steps=1)


def test_weakly_typed_initial_state_is_promoted_to_float():
    agent = make_custom(
        ConstantAgent,
        init=lambda self, weights, spec: jnp.full(2, 0),
        step=lambda self, weights, state, now, draws: (state + 0.5 * now.learn, 0, True),
    )
    env = make_custom(
        jc.Centering,
        reset=lambda self, draws: 0,
        step=lambda self, state, action, draws: (state + 0.1, state, False),
        observe=lambda self, state: 0,
    )
    results = jc.sweep(agent, env, steps=999, measure=lambda run: run.agent_state)
    assert results["measure"].values.tolist() == [[499.5, 499.5]]
    assert results["episode_return"].max() == pytest.approx(0.1 * 49 * 50 / 2, rel=1e-5)
