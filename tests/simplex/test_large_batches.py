"""The solvers that a CPU tries first on a large batch, their blocks, and the table of f."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot._backend import row_blocks
from jaxpot._backend.tuning import is_tuned
from jaxpot.simplex import attempt
from tests.simplex.oracle import SemiBandit, Softplus

pytestmark = pytest.mark.usefixtures("quick_compilation")

N = 642
RNG = np.random.default_rng(0)
PRIOR = np.float32(RNG.uniform(0.2, 3, N) * (np.arange(N) != 5))
OPTIONS = {
    "none": {},
    "prior": {"prior": PRIOR},
    "floor": {"floor": 0.3 / N},
    "cap": {"total": 4, "cap": 1},
    "all": {"total": 2, "cap": np.float32(RNG.uniform(0.1, 0.5, N)), "floor": 1e-4, "prior": PRIOR},
}


def tsallis_psi(alpha):
    d = alpha - 1
    return np.exp if d == 0 else lambda u: np.maximum(1 + d * u, 0) ** (1 / d)


def hybrid_psi(u):
    """2 - 2 r - r^2 / 4 = u, for r = z^(-1/2)."""
    gap = np.maximum(2 - u, 0)
    return ((1 + np.sqrt(1 + gap / 4)) / gap) ** 2


POTENTIALS = {
    **{str(a): (jp.Tsallis(a), tsallis_psi(a)) for a in (0.5, 1.0, 1.3, 1.5, 1.8, 2.0)},
    "array": (jp.Tsallis(jnp.float32(1.25)), tsallis_psi(1.25)),
    "barrier": (jp.LogBarrier(), lambda u: 1 / np.maximum(-u, 0)),
    "softplus": (Softplus(), lambda u: np.logaddexp(0, u)),
    "hybrid": (jp.Hybrid([jp.Tsallis(0.5), jp.LogBarrier()], [1, 0.25]), hybrid_psi),
    "sparse hybrid": (
        jp.Hybrid([jp.Tsallis(2.0)] * 2, [1, 0.5]),
        lambda u: tsallis_psi(2)(u / 1.5),
    ),
}
QUICK = [("1.5", "all"), ("2.0", "cap"), ("softplus", "none"), ("hybrid", "none")]
CASES = [
    pytest.param(name, option, marks=() if (name, option) in QUICK else pytest.mark.thorough)
    for name in POTENTIALS
    for option in OPTIONS
    if option != "none" or not isinstance(POTENTIALS[name][0], jp.Tsallis)
]


def bisected(psi, y, total=1, prior=1, floor=0, cap=np.inf):
    """P in float64."""
    y, kept = y.astype(float), (y > -np.inf) & (prior != 0)

    def entries(shift):
        with np.errstate(all="ignore"):
            return np.where(kept, np.clip(prior * psi(y + shift), floor, cap), 0)

    low, high = np.full((2, len(y), 1), [[[-1e5]], [[1e5]]])
    for _ in range(60):
        middle = (low + high) / 2
        light = entries(middle).sum(-1, keepdims=True) < total
        low, high = np.where(light, middle, low), np.where(light, high, middle)
    return entries(low)


def scores():
    """Flat to peaked rows; then tied, offset, lopsided and partly masked ones."""
    y = np.random.default_rng(1).normal(size=(24, N))
    y[:18] *= np.geomspace(1e-3, 30, 18)[:, None]
    y[18], y[19], y[20] = 0, y[19].round(), y[20] + 1e4
    y[21, :2] += 1e3
    y[22, ::3] = y[23, 40:] = -np.inf
    return np.float32(y)


@pytest.mark.oracle
@pytest.mark.parametrize(("name", "option"), CASES)
@pytest.mark.thorough
def test_probabilities_are_accurate(name, option):
    (potential, psi), options, y = POTENTIALS[name], OPTIONS[option], scores()
    expected = bisected(psi, y, **options)
    assert_allclose(potential.probabilities(y, **options), expected, atol=1e-6, rtol=0)
    y[0], y[1, 9], y[2, 9] = -np.inf, np.nan, np.inf
    expected[0], expected[1:3] = 0, np.nan
    assert_allclose(potential.probabilities(y, **options), expected, atol=1e-6, rtol=0)


@pytest.fixture
def blocks_without_fallback(monkeypatch):
    """Cut small batches too, and make every row NaN that the first solver does not accept."""
    if jax.default_backend() != "cpu" or not is_tuned():
        pytest.skip("only a CPU has these solvers")

    def give_up(potential, rows):
        nan, no = rows.y * jnp.nan, rows.y > jnp.inf
        flags = (no, no) if rows.clips else (None, None)
        failed = None if potential._known_to_increase else rows.any(no)
        return attempt.RowSolution(nan, rows.sum(nan), rows.sum(nan), *flags, failed)

    monkeypatch.setattr(attempt, "solve_general", give_up)
    monkeypatch.setattr(row_blocks, "_BLOCK_SIZE", 5 * N)
    monkeypatch.setattr(row_blocks, "_LEAN_FACTOR", 1)
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("name", "option"), [c for c in CASES if c.values[0] != "sparse hybrid"])
def test_ordinary_rows_need_no_fallback(name, option, blocks_without_fallback):
    # The last of three blocks overlaps the second.
    (potential, psi), options, y = POTENTIALS[name], OPTIONS[option], scores()[np.r_[:14, 18:21]]
    assert_allclose(potential.probabilities(y, **options), bisected(psi, y, **options), atol=1e-6)


def test_blocks_cut_the_options_too(blocks_without_fallback):
    y, total = scores()[:14], np.linspace(1, 3, 14)[:, None]
    prior, cap = np.random.default_rng(2).uniform(0.3, 1, (2, *y.shape))
    p = jp.Exponential().probabilities(y.T, axis=0, total=total.T, prior=prior.T, cap=cap.T)
    assert_allclose(p.T, bisected(np.exp, y, total, prior, cap=cap), atol=1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["2.0", pytest.param("1.3", marks=pytest.mark.thorough)])
def test_short_rows(name):
    (potential, psi), y = POTENTIALS[name], scores()[:22, :603].reshape(-1, 67)
    expected = bisected(psi, y)
    y[0], y[1, 9], y[2, 66] = -np.inf, np.nan, np.nan
    expected[0], expected[1:3] = 0, np.nan
    assert_allclose(potential.probabilities(y), expected, atol=1e-6, rtol=0)


def test_a_high_score_outweighs_a_tiny_prior():
    y, prior = np.zeros((1, N), np.float32), np.ones(N, np.float32)
    y[0, 0], prior[0] = 76, 1e-30
    expected = scipy.special.softmax(y + np.log(prior.astype(float)), -1)
    assert_allclose(jp.Exponential().probabilities(y, prior=prior), expected, atol=1e-6)


def test_clipped_entries_have_no_gradient():
    y, weights = scores()[6:18], np.random.default_rng(2).normal(size=(12, N)).astype(np.float32)
    options = {"total": 2, "cap": 0.4, "floor": 1e-3}
    p = bisected(tsallis_psi(1.5), y, **options)
    slope = np.sqrt(p) * (p > 1e-3) * (p < 0.4)
    expected = slope * (weights - np.average(weights, -1, slope, keepdims=True))
    # The caps of the last row's five entries add up to its total, so it cannot move.
    y[-1, 5:], expected[-1] = -np.inf, 0
    _, pullback = jax.vjp(lambda y: jp.Tsallis(1.5).probabilities(y, **options), y)
    assert_allclose(pullback(weights)[0], expected, atol=2e-6)


class Kinked(jp.Potential):
    def inverse(self, z):
        return jnp.log(z) + jax.nn.relu(z - 0.3)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("potential", "primal"),
    [
        (SemiBandit(), lambda z: scipy.special.xlog1py(1 - z, -z) - np.sqrt(z)),
        (Kinked(), lambda z: scipy.special.xlogy(z, z) - z + np.maximum(z - 0.3, 0) ** 2 / 2),
    ],
    ids=["pole", "kink"],
)
def test_the_table_of_the_primal(potential, primal):
    z = np.float32(np.r_[0, np.geomspace(1e-30, 0.29, 4000), np.linspace(0.1, 0.999, 4000)])
    # Past a kink, the quadrature that fills the table is itself less accurate.
    smooth = (z < 0.3) | isinstance(potential, SemiBandit)
    ours, expected = np.asarray(jax.jit(potential.primal)(z)), primal(z.astype(float))
    assert_allclose(ours[smooth], expected[smooth], rtol=1e-5, atol=1e-12)
    assert_allclose(ours, expected, atol=1e-2)
