"""The equations of 28 flows in the dysts collection, as functions of (state, t, parameters).

The collection's file gives the parameters and an initial state for each name. A driven flow has its
phase as a last coordinate there. `USES_TIME` lists those that are written with `t` instead.
"""

import jax.numpy as jnp

USES_TIME = ("Duffing", "ForcedVanDerPol", "ParametricPendulum")


def compute_chua_rates(x, y, z, t, p):
    diode = p.m1 * x + (p.m0 - p.m1) * jnp.clip(x, -1, 1)
    return p.alpha * (y - x - diode), x - y + z, -p.beta * y


def compute_belousov_zhabotinsky_rates(x, z, v, t, p):
    y = p.yb1 / p.y0 * z * v / (p.yb2 * x + p.yb3 + p.kf)
    autocatalysis = (p.ci - p.z0 * z) * jnp.sqrt(x)
    rates = (
        (p.c1 * x + p.c2) * y + p.c4 * autocatalysis + (p.c3 * x + p.c5 * z - p.kf) * x,
        p.c6 / p.z0 * autocatalysis + (p.c7 * x + p.c8 * v + p.c9 - p.kf) * z,
        (p.c10 * x + p.c11) * y + p.c12 * x**2 + (p.c13 * z - p.kf) * v,
    )
    return [p.t0 * rate for rate in rates]


def compute_food_chain_rates(x, y, z, t, p):
    grazing, predation = p.a1 * x * y / (1 + p.b1 * x), p.a2 * y * z / (1 + p.b2 * y)
    return x * (1 - x) - grazing, grazing - predation - p.d1 * y, predation - p.d2 * z


FIELDS = {
    "Lorenz": lambda x, y, z, t, p: (p.sigma * (y - x), x * (p.rho - z) - y, x * y - p.beta * z),
    "Rossler": lambda x, y, z, t, p: (-y - z, x + p.a * y, p.b + z * (x - p.c)),
    "Chen": lambda x, y, z, t, p: (p.a * (y - x), (p.c - p.a - z) * x + p.c * y, x * y - p.b * z),
    "Chua": compute_chua_rates,
    "Halvorsen": lambda x, y, z, t, p: [
        -p.a * u - p.b * (v + w) - v**2 for u, v, w in ((x, y, z), (y, z, x), (z, x, y))
    ],
    "Thomas": lambda x, y, z, t, p: [
        p.b * jnp.sin(v) - p.a * u for u, v in ((x, y), (y, z), (z, x))
    ],
    "Rucklidge": lambda x, y, z, t, p: ((p.b - z) * y - p.a * x, x, y**2 - z),
    "SprottB": lambda x, y, z, t, p: (y * z, x - y, 1 - x * y),
    "RabinovichFabrikant": lambda x, y, z, t, p: (
        y * (z - 1 + x**2) + p.g * x,
        x * (3 * z + 1 - x**2) + p.g * y,
        -2 * z * (p.a + x * y),
    ),
    "Dadras": lambda x, y, z, t, p: (
        y - p.p * x + p.o * y * z,
        p.r * y + z * (1 - x),
        p.c * x * y - p.e * z,
    ),
    "BurkeShaw": lambda x, y, z, t, p: (-p.n * (x + y), -y - p.n * x * z, p.n * x * y + p.e),
    "MooreSpiegel": lambda x, y, z, t, p: (y, p.a * z, p.eps * y * (1 - x**2) - z - p.b * x),
    "Lorenz84": lambda x, y, z, t, p: (
        p.a * (p.f - x) - y**2 - z**2,
        (x - 1) * y - p.b * x * z + p.g,
        (x - 1) * z + p.b * x * y,
    ),
    "RikitakeDynamo": lambda x, y, z, t, p: (y * z - p.mu * x, (z - p.a) * x - p.mu * y, 1 - x * y),
    "ShimizuMorioka": lambda x, y, z, t, p: (y, x * (1 - z) - p.a * y, x**2 - p.b * z),
    "HyperRossler": lambda x, y, z, w, t, p: (
        -y - z,
        x + p.a * y + w,
        p.b + x * z,
        p.d * w - p.c * z,
    ),
    "HenonHeiles": lambda x, y, u, v, t, p: (
        u,
        v,
        -x * (1 + 2 * p.lam * y),
        p.lam * (y**2 - x**2) - y,
    ),
    # Driven.
    "Duffing": lambda x, y, t, p: (
        y,
        p.gamma * jnp.cos(p.omega * t + p.phase) - p.delta * y - p.beta * x - p.alpha * x**3,
    ),
    "ForcedVanDerPol": lambda x, y, t, p: (
        y,
        p.mu * (1 - x**2) * y - x + p.a * jnp.sin(p.w * t + p.phase),
    ),
    "ParametricPendulum": lambda x, y, t, p: (
        y,
        -p.beta * y - (1 + p.p * jnp.cos(p.omega * t + p.phase)) * jnp.sin(x),
    ),
    "DrivenPendulum": lambda x, y, phase, t, p: (
        y,
        p.g * jnp.cos(phase) - y / p.q - jnp.sin(x),
        p.omega,
    ),
    "ForcedBrusselator": lambda x, y, phase, t, p: (
        p.a + x * (x * y - p.b - 1) + p.f * jnp.cos(phase),
        x * (p.b - x * y),
        p.w,
    ),
    "ForcedFitzHughNagumo": lambda v, w, phase, t, p: (
        v - v**3 / 3 - w + p.curr + p.f * jnp.sin(phase),
        p.gamma * (v + p.a - p.b * w),
        p.omega,
    ),
    # Stiff, or with widely separated time scales.
    "BelousovZhabotinsky": compute_belousov_zhabotinsky_rates,
    "IsothermalChemical": lambda a, b, c, t, p: (
        p.mu * (p.kappa + c) - a * (1 + b**2),
        (a * (1 + b**2) - b) / p.sigma,
        (b - c) / p.delta,
    ),
    "HindmarshRose": lambda x, y, z, t, p: (
        (y + z + x**2 * (p.b - p.a * x)) / p.tx - x,
        z + x**2 * (p.b - p.d - p.a * x),
        (p.c - p.s * x - z) / p.tz,
    ),
    "KawczynskiStrizhak": lambda x, y, z, t, p: (
        p.gamma * (y + x * (3 * p.mu - x**2)),
        p.beta - 2 * p.mu * x - y - z,
        p.kappa * (x - z),
    ),
    "HastingsPowell": compute_food_chain_rates,
}
