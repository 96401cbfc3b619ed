"""entmax, qjax and optax on one job, each with the cheapest settings that solve it.

Each peer is a call that returns P, and with a cotangent also the gradients in the scores and, if it
is an array, in alpha. A peer that is not installed is `None`.
"""

import functools
import importlib.util

import jax
import numpy as np
import optax

from benchmarks import harness, meters

# How far from the true P a peer may be. jaxpot is held to a tenth of this.
TOLERANCE = 1e-5
ITERATIONS = (6, 9, 12, 15, 18, 22, 26, 32)


def jax_call(function, y, alpha, cotangent):
    """Compile `function(y, alpha)`, in which a float alpha stays a constant."""
    arguments = (y,) if isinstance(alpha, float) else (y, alpha)

    @jax.jit
    def run(arguments, cotangent):
        bound = function if len(arguments) == 2 else lambda y: function(y, alpha)
        if cotangent is None:
            return (bound(*arguments),)
        p, pullback = jax.vjp(bound, *arguments)
        return p, *pullback(cotangent)

    return lambda: run(arguments, cotangent)


def peers(y, alpha, cotangent, truth):
    found = {}
    # entmax has no alpha below 1.
    for name, build in [("qjax", _qjax), ("entmax", _entmax)][: 1 + bool(alpha > 1)]:
        found[name] = build(y, alpha, cotangent, truth) if importlib.util.find_spec(name) else None
    if not any(found.values()) and isinstance(alpha, float) and alpha == 2:
        # optax sorts each row, which is far slower than either of the others.
        project = jax.vmap(optax.projections.projection_simplex)
        found["optax"] = jax_call(lambda y, _: project(y), y, alpha, cotangent)
    return found


@functools.cache
def _qjax_forward(alpha, iterations):
    import qjax

    return jax.jit(lambda y: qjax.tsallis_entmax(y, q=alpha, num_iters=iterations))


def _fewest_iterations(solve, truth):
    accurate = (n for n in ITERATIONS if np.abs(np.asarray(solve(n)) - truth).max() <= TOLERANCE)
    return next(accurate, ITERATIONS[-1])


def _qjax(y, alpha, cotangent, truth):
    import qjax

    iterations = _fewest_iterations(lambda n: _qjax_forward(float(alpha), n)(y), truth)
    function = functools.partial(qjax.tsallis_entmax, num_iters=iterations)
    return jax_call(function, y, alpha, cotangent)


def _entmax(y, alpha, cotangent, truth):
    import entmax
    import torch

    scores = harness.to_torch(y, cotangent is not None)
    inputs, fixed = [scores], isinstance(alpha, float)
    if fixed and alpha in (1.5, 2):
        exact = entmax.sparsemax if alpha == 2 else entmax.entmax15
        support = int((truth > 0).sum(-1).max())
        sizes = {k for k in (support // 2 + 1, support + 1) if k < y.shape[-1]}
        sizes |= {None} if y.shape[-1] <= 256 else set()
        solve = min((functools.partial(exact, scores, k=k) for k in sizes or {None}), key=_seconds)
    else:
        if not fixed:
            alpha = harness.to_torch(alpha, cotangent is not None)
            inputs.append(alpha)
        bisect = functools.partial(entmax.entmax_bisect, scores, alpha)
        iterations = _fewest_iterations(lambda n: bisect(n_iter=n).detach().cpu(), truth)
        solve = functools.partial(bisect, n_iter=iterations)
    if cotangent is None:
        return lambda: (solve(),)
    weights = harness.to_torch(cotangent)

    def run():
        p = solve()
        return p.detach(), *torch.autograd.grad(p, inputs, weights)

    return run


def _seconds(call):
    call()
    return meters.timed(call)[0]
