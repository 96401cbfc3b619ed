"""Warm starts against cold ones, over a whole training by maximum likelihood."""

import functools
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.ndimage import distance_transform_edt

import jaxpot as jp
from benchmarks import meters
from benchmarks.harness import Missing, close_to


@dataclass
class WarmStarts:
    """The sweeps that it takes to recover the couplings of a spin glass from exact samples."""

    side: int
    plaquettes: bool
    updates: int

    def run(self):
        shape = self.side, self.side
        edges, optimizer = jp.lattice(shape), optax.sgd(0.5, momentum=0.5)
        truth = 0.5 * np.random.default_rng(0).standard_normal(len(edges))
        scopes, states, energies = jp.ising(edges, truth)
        graph = jp.RegionGraph(scopes, states, jp.plaquettes(shape) if self.plaquettes else "bethe")
        spins = 2 * np.asarray(jp.sample(graph, energies, jax.random.key(0), 20_000), int) - 1
        correlations = spins[:, edges].prod(-1).mean(0)

        def train(warm):
            couplings, found, sweeps = jnp.zeros(len(edges)), None, 0
            state = optimizer.init(couplings)
            for _ in range(self.updates):
                energies = jp.ising(edges, couplings).energies
                found = jp.solve(graph, energies, init=found if warm else None)
                pairs = np.asarray(found.factor_marginals[0])
                gradient = 2 * np.trace(pairs, axis1=1, axis2=2) - 1 - correlations
                change, state = optimizer.update(gradient, state)
                couplings, sweeps = couplings + change, sweeps + int(found.steps)
            return couplings, sweeps

        (learned, warm), (same, cold) = train(True), train(False)
        close_to(1e-3)(learned, same)
        return {
            "answer": f"RMS error {np.sqrt(np.mean((learned - truth) ** 2)):.3f}",
            "sweeps": warm,
            "cold_sweeps": cold,
            "sweep_share": warm / cold,
            "at_most": {"sweep_share": 0.5},
        }


class Stereo:
    """A grid CRF with default settings, trained on a crop of scikit-image's stereo pair."""

    def run(self):
        from skimage.data import stereo_motorcycle
        from skimage.measure import block_reduce

        *photos, disparity = (image[:498] for image in stereo_motorcycle())
        left, right = (block_reduce(np.float32(x) / 255, (3, 3, 1), np.mean) for x in photos)
        crop, edges = np.s_[20:68, 70:118], jp.lattice((48, 48))
        shifted = np.stack([np.roll(right, shift, axis=1)[crop] for shift in range(21)], axis=2)
        mismatch = np.minimum(np.abs(left[crop][:, :, None] - shifted).mean(axis=3), 0.1)
        contrast = np.abs(np.diff(left[crop].reshape(-1, 3)[edges], axis=1)).mean(axis=2)
        truth = np.round(block_reduce(disparity, 3, np.mean) / 3)[crop]
        known = np.isfinite(truth)
        labels = truth[*distance_transform_edt(~known, return_indices=True)[1]].astype(int).ravel()
        graph = jp.RegionGraph([edges, np.arange(48**2)[:, None]], 21)

        def energies(parameters):
            sharpness, first, bias, second = parameters
            hidden = jnp.tanh(10 * contrast * first[None] + bias[None])
            pairs = jp.factors.TruncatedLinear(jnp.exp(hidden @ second[1:] + second[0] - 1), 3)
            return [pairs, jnp.exp(sharpness) * mismatch.reshape(-1, 21)]

        crf, optimizer = jp.nn.CRF(energies, graph), optax.adam(0.1)
        parameters = jnp.float32(3), *jax.random.normal(jax.random.key(0), (2, 8)), jnp.zeros(9)

        @jax.jit
        def update(parameters, state):
            change, state = optimizer.update(jax.grad(crf.loss)(parameters, labels), state)
            return optax.apply_updates(parameters, change), state

        predict = jax.jit(lambda parameters: crf(parameters).marginals.argmax(axis=1))
        state, errors, start = optimizer.init(parameters), [], time.perf_counter()
        for step in range(1, 81):
            parameters, state = update(parameters, state)
            if step % 8 == 0:
                errors.append(np.mean(abs(predict(parameters) - labels)[known.ravel()] > 1))
        return {
            "answer": f"{errors[-1]:.3f} of the pixels wrong, and at best {min(errors):.3f}",
            "seconds": time.perf_counter() - start,
            "right": errors[-1] <= min(0.065, min(errors) + 0.01),
        }


def cases(quick):
    side, updates = (2, 3) if quick else (8, 150)
    for regions in ["Bethe"] if quick else ["Bethe", "plaquettes"]:
        name = f"{side}×{side} spin glass, {regions}, {updates} updates"
        yield name, functools.partial(WarmStarts, side, regions == "plaquettes", updates)
    if not quick:
        stereo = (
            Stereo if meters.installed("skimage") else functools.partial(Missing, "scikit-image")
        )
        yield "a stereo CRF, 48×48, 21 labels, 80 updates", stereo
