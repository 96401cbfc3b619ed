import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpot._backend import weighted_search
from jaxpot.simplex.draws import draw

pytestmark = pytest.mark.usefixtures("quick_compilation")


@jax.jit(static_argnums=1)
def drawn(p, plays, bits):
    p = jnp.broadcast_to(jnp.float32(p)[:, None], (len(p), bits.shape[1]))
    return draw(p, plays, bits)


def random_bits(draws):
    """Random, but for the extremes."""
    bits = np.random.default_rng(0).integers(2**32, size=(2, draws), dtype=np.uint32)
    bits[:, :4] = [[0, 0, 2**32 - 1, 2**32 - 1], [0, 2**32 - 1, 0, 2**32 - 1]]
    return bits


def spiky(arms, plays):
    p = np.random.default_rng(arms).uniform(size=arms) * (np.arange(arms) % 3 > 0)
    p[-1] = 0
    return p / p.sum() * plays


@pytest.mark.parametrize(
    "p",
    [
        [0, 0.5, 0, 0.5, 0],
        np.r_[np.full(31, 1 / 31), 0],
        spiky(331, 1),
        [0.75, 0.5, 0, 0.5, 0.25],
        [1, 0.3, 0, 1, 0.7],
        [1 - 2**-23, 0, 1 - 2**-23, 1 - 2**-22],
        spiky(101, 20),
    ],
    ids=len,
)
def test_inclusion_probabilities(p):
    p, draws = np.array(p), 50_000
    arms = np.sort(drawn(p, round(p.sum()), random_bits(draws)), axis=0)
    assert np.all(np.diff(arms, axis=0) > 0)
    rate = np.bincount(arms.ravel(), minlength=len(p)) / draws
    assert np.all(abs(rate - p) <= 5 * np.sqrt(p * (1 - p) / draws))


@pytest.mark.parametrize("arms", [17, 331])
def test_every_search_finds_the_same_arms(arms, monkeypatch):
    weights = np.random.default_rng(0).integers(3, size=arms, dtype=np.int32)
    points = np.arange(weights.sum(), dtype=np.int32)
    on_cpu = jax.jit(lambda: weighted_search.locate(jnp.asarray(weights), lambda _: points))()
    np.testing.assert_array_equal(np.bincount(on_cpu, minlength=arms), weights)
    on_gpu = jax.jit(jax.vmap(weighted_search._bisect, (0, None)))(points, weights)
    np.testing.assert_array_equal(on_gpu, on_cpu)
    monkeypatch.setenv("JAXPOT_PLAIN", "1")
    plain = jax.jit(lambda: weighted_search.locate(jnp.asarray(weights), lambda _: points))()
    np.testing.assert_array_equal(plain, on_cpu)


def test_systematic_sampling_gives_its_three_sets():
    arms = np.sort(drawn(np.array([0.75, 0.5, 0, 0.5, 0.25]), 2, random_bits(50_000)[:, 4:]), 0)
    sets, counts = np.unique(arms.T, axis=0, return_counts=True)
    assert sets.tolist() == [[0, 1], [0, 3], [1, 4]]
    np.testing.assert_allclose(counts / 50_000, [0.25, 0.5, 0.25], atol=0.01)


@pytest.mark.parametrize("tiny", [1e-8, 1e-11])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_tiny_probability_is_drawn_at_its_rate(tiny, place):
    # Count over the only 256 values of the first word that can reach the arm.
    p, bits = np.insert([0.5, 0.5], place, tiny), random_bits(2**22)
    bits[0] = bits[0] % 256 + [0, 2**31 - 128, 2**32 - 256][place]
    rate = np.mean(np.asarray(drawn(p, 1, bits)) == place) * 256 / 2**32
    np.testing.assert_allclose(rate, tiny, rtol=0.15 if tiny < 1e-9 else 0.01)
