"""A hash of a traced program that covers its operations and constants, but not its names.

Stores hold these digests, so the text that is hashed must not change.
"""

import functools
import hashlib
import re
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxchaos.backend.leaves import is_concrete, to_numpy

_IGNORED_PARAMS = {"name", "debug_info", "in_tree", "out_tree"}  # They affect no result.
_ADDRESS_PATTERN = re.compile(r" at 0x\w+")
_cached_repr = functools.lru_cache(maxsize=4096)(repr)


class Fingerprint(NamedTuple):
    """The result of `compute_fingerprint`.

    Attributes:
        digest: SHA-256 of the operations and constants, in hexadecimal.
        unhashable_inputs: What `digest` does not cover: "tracer" for a constant that an enclosing
            transformation traces, "callback" for a host callback with outputs, and "printing" for
            one without.
        primitives: The names of the program's primitives, at any depth.
    """

    digest: str
    unhashable_inputs: frozenset[str]
    primitives: frozenset[str]


def compute_fingerprint(closed_jaxpr: Any) -> Fingerprint:
    """Hash `closed_jaxpr`. Constants are read at each call, since arrays can be mutated."""
    unhashable_inputs, primitives = set[str](), set[str]()
    digests = weakref.WeakKeyDictionary[Any, str]()

    def encode_value(value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if value not in digests:
                constants = encode_value(getattr(value, "consts", ()))
                text = repr((constants, encode_jaxpr(getattr(value, "jaxpr", value))))
                digests[value] = hashlib.sha256(text.encode()).hexdigest()
            return digests[value]
        if isinstance(value, tuple | list):
            return [encode_value(item) for item in value]
        if not is_concrete(value):
            unhashable_inputs.add("tracer")
        elif hasattr(value, "__array__") and not isinstance(value, type):
            array = to_numpy(value)
            return array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
        return None if callable(value) else _ADDRESS_PATTERN.sub("", repr(value))

    def encode_jaxpr(jaxpr: Any) -> list[Any]:
        indices: dict[Any, int] = {}  # Variables are numbered in order of first appearance.

        def encode_variables(variables: Any) -> list[Any]:
            return [
                encode_value(variable.val)
                if isinstance(variable, core.Literal)
                else indices.setdefault(variable, len(indices))
                for variable in variables
            ]

        inputs = [*jaxpr.constvars, *jaxpr.invars]
        entries: list[Any] = [encode_variables(inputs), [repr(x.aval) for x in inputs]]
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if "callback" in name:
                unhashable_inputs.add("callback" if equation.outvars else "printing")
            primitives.add(name)
            params = {
                key: encode_value(value)
                for key, value in sorted(equation.params.items())
                if key not in _IGNORED_PARAMS
            }
            params["settings"] = _cached_repr(equation.ctx)  # The JAX options that lowering reads.
            variables = encode_variables([*equation.invars, *equation.outvars])
            entries.append(
                (name, params, variables, [_cached_repr(x.aval) for x in equation.outvars])
            )
        return [*entries, encode_variables(jaxpr.outvars)]

    with jax.core.eval_context():
        return Fingerprint(
            encode_value(closed_jaxpr), frozenset(unhashable_inputs), frozenset(primitives)
        )
