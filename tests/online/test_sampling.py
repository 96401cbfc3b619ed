import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpot.online.sampling import draw


@jax.jit(static_argnums=1)
def drawn(law, plays, bits):
    law = jnp.broadcast_to(jnp.float32(law)[:, None], (len(law), bits.shape[1]))
    return draw(law, plays, bits)


def random_bits(draws):
    """Random, but for the extremes."""
    bits = np.random.default_rng(0).integers(2**32, size=(2, draws), dtype=np.uint32)
    bits[:, :4] = [[0, 0, 2**32 - 1, 2**32 - 1], [0, 2**32 - 1, 0, 2**32 - 1]]
    return bits


def spiky(arms, plays):
    law = np.random.default_rng(arms).uniform(size=arms) * (np.arange(arms) % 3 > 0)
    law[-1] = 0
    return law / law.sum() * plays


@pytest.mark.parametrize(
    "law",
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
def test_inclusion_probabilities(law):
    law, draws = np.array(law), 50_000
    arms = np.sort(drawn(law, round(law.sum()), random_bits(draws)), axis=0)
    assert np.all(np.diff(arms, axis=0) > 0)
    rate = np.bincount(arms.ravel(), minlength=len(law)) / draws
    assert np.all(abs(rate - law) <= 5 * np.sqrt(law * (1 - law) / draws))


def test_systematic_sampling_gives_its_three_sets():
    arms = np.sort(drawn(np.array([0.75, 0.5, 0, 0.5, 0.25]), 2, random_bits(50_000)[:, 4:]), 0)
    sets, counts = np.unique(arms.T, axis=0, return_counts=True)
    assert sets.tolist() == [[0, 1], [0, 3], [1, 4]]
    np.testing.assert_allclose(counts / 50_000, [0.25, 0.5, 0.25], atol=0.01)


@pytest.mark.parametrize("tiny", [1e-8, 1e-11])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_tiny_probability_is_drawn_at_its_rate(tiny, place):
    # Count over the only 256 values of the first word that can reach the arm.
    law, bits = np.insert([0.5, 0.5], place, tiny), random_bits(2**22)
    bits[0] = bits[0] % 256 + [0, 2**31 - 128, 2**32 - 256][place]
    rate = np.mean(np.asarray(drawn(law, 1, bits)) == place) * 256 / 2**32
    np.testing.assert_allclose(rate, tiny, rtol=0.15 if tiny < 1e-9 else 0.01)
