"""Dependency analysis of jaxprs."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, strategies as st
from jax import lax

from jaxchaos.backend.dependencies import find_batched_outputs, find_live_inputs, find_live_state

INDICES = st.integers(0, 4)


@given(st.lists(INDICES, min_size=5, max_size=5), INDICES, INDICES)
def test_dependencies_through_a_loop_match_what_vmap_batches(
    source_indices, input_index, predicate_index
):
    def run_loop(x):
        def body(state):
            return [jax.jit(lambda a, b: (a + 1, b))(state[k], x)[0] for k in source_indices]

        initial_state = [x if k == input_index else jnp.zeros(()) for k in range(5)]
        return lax.while_loop(lambda state: state[predicate_index] < 9, body, initial_state)

    is_batched = []

    @jax.custom_batching.custom_vmap
    def record_batching(state, x):
        return state

    @record_batching.def_vmap
    def record_batched_leaves(batch_size, in_batched, state, x):
        is_batched.extend(in_batched[0])
        return state, in_batched[0]

    jax.eval_shape(jax.vmap(lambda x: record_batching(run_loop(x), x)), np.zeros(2))
    assert find_batched_outputs(run_loop, np.float32(0))[1] == is_batched


def test_operand_that_no_branch_reads_is_not_live():
    def compute_output(params, unused, x):
        return lax.cond(x > 0, lambda a, b: a * x, lambda a, b: a + 1, params["scale"], unused)

    params = {"bias": np.zeros(3), "scale": 2.0}
    assert find_live_inputs(compute_output, params, 1.0, 1.0) == [False, True, False, True]


def test_live_state_omits_constant_and_write_only_leaves():
    def step(leaves):
        position, log, gain, velocity, acceleration = leaves
        return [position + velocity, log + position, gain, acceleration * gain, acceleration + 1]

    assert find_live_state(step, [1.0] * 5, output_count=1) == [0, 3, 4]
