"""The `component` decorator: validation, static and traced fields, repr and pickling."""

import ast
import dataclasses
import graphlib
import pathlib
import pickle
import typing

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, ConstantAgent

import jaxchaos as jc


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: jc.ChaoticQ(gain=-1), "ChaoticQ.gain must be at least 0, not -1"),
        (lambda: jc.ChaoticQ(gain=np.nan), "gain must be finite"),
        (lambda: jc.GridWorld(goal_reward=1e39), "goal_reward must be finite as a 32-bit number"),
        (lambda: jc.FisherEigen(tau_p=1e-50), "above 0, not 1e-50, which is 0 in 32 bits"),
        (lambda: jc.Partition([[np.nan]]), "edges must be finite"),
        (lambda: jc.LogisticControl(controls=[0, -1e39]), "controls must be finite"),
        (lambda: jc.ChaoticQ(gain="2"), "gain must be a number, not '2'"),
        (lambda: jc.ChaoticQ(gain=[1, 2]), "gain must be a number"),
        (lambda: jc.ChaoticQ(units=10**9), "at most 10,000"),
        (lambda: jc.ChaoticQ(density=0), "above 0 and at most 1"),
        (
            lambda: jc.ChaoticQ(optimizer=optax.adam(0.1)),
            r"pass optax.adam, not optax.adam\(rate\)",
        ),
        (lambda: jc.ChaoticQ(normalized=1), "True or False"),
        (lambda: jc.ChaoticQ(leak=0.3), "leak must be an instance of MixedTimeScales"),
        (lambda: jc.ChaoticQ(units=2, layers=3), "cannot fill"),
        (lambda: jc.TabularQ(exploration=0.1), "must be an instance of Exploration"),
        (lambda: jc.NetworkQ(exploration=jc.VDBE()), "needs a table"),
        (lambda: jc.Changing([jc.TMaze()], every=2, unit="step"), "did you mean 'steps'"),
        (lambda: jax.jit(lambda n: jc.TMaze(n))(3), "is static, so it cannot be traced"),
    ],
)
def test_rejects_invalid_field_values(construct, message):
    with pytest.raises((ValueError, TypeError), match=message):
        construct()


def test_rejects_undecorated_subclass():
    with pytest.raises(TypeError, match="Undecorated needs the decorator"):
        jc.train(type("Undecorated", (ConstantAgent,), {})(), jc.TMaze(), KEY, steps=1)


def test_rejects_unannotated_field():
    with pytest.raises(TypeError, match="Fast.learning_rate .* needs an annotation"):
        jc.component(type("Fast", (jc.TabularQ,), {"learning_rate": 0.9}))
    cls = jc.component(type("Unannotated", (ConstantAgent,), {"kappa": 0.9}))
    with pytest.raises(ValueError, match="'kappa' needs an annotation"):
        jc.sweep(cls(), jc.TMaze(), grid={"kappa": [0.1]}, steps=1)


def test_classes_with_equal_fields_have_distinct_tree_structures():
    same_name_class = jc.component(type("ConstantAgent", (ConstantAgent,), {}))
    assert jax.tree.structure(same_name_class()) != jax.tree.structure(ConstantAgent())


def test_string_annotations_determine_static_fields():
    annotations = {
        "rate": "float",
        "size": "int",
        "limit": "int | None",
        "rule": "Callable[[], int]",
    }
    cls = jc.component(type("Deferred", (), {"__annotations__": annotations}))
    assert jax.tree.leaves(cls(1, 2, 3, int)) == [1.0]


def test_unions_literals_and_explicit_static_flags():
    @jc.component
    class Mixed:
        union: int | float = 0.5
        size: typing.Literal[2, 4] = 2
        optional: typing.Annotated[float | None, "a note"] = 1
        static: float = jc.field(3, static=True)
        traced: int = jc.field(7, static=False)

    assert jax.tree.leaves(Mixed(size=4)) == [0.5, 1.0, 7]
    with pytest.raises(ValueError, match="size cannot be 3"):
        Mixed(size=3)


def test_import_graph_is_acyclic():
    root, imports = pathlib.Path(jc.__file__).parents[1], {}
    for file in root.glob("jaxchaos/**/*.py"):
        name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        nodes = [
            x for x in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(x, ast.ImportFrom)
        ]
        imports[name] = {x.module for x in nodes} | {
            f"{x.module}.{y.name}" for x in nodes for y in x.names
        }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_components_are_frozen_and_picklable_and_repr_omits_defaults():
    agent = jc.TabularQ(exploration=jc.EpsilonGreedy(0.1))
    assert (
        repr(pickle.loads(pickle.dumps(agent)))
        == "TabularQ(exploration=EpsilonGreedy(epsilon=0.1))"
    )
    assert [repr(x) for x in (jc.GridWorld(), jc.CartPole().boxed())] == [
        "GridWorld()",
        "Binned(env=CartPole(), partition=Partition(3 x 3 x 6 x 3 boxes))",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        agent.discount = 1
