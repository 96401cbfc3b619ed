"""UCB, KL-UCB and Thompson sampling as parallel Numba loops in float64, on Bernoulli arms.

Each loop keeps what it can for every arm, and renews it for the arm played alone. Each run has
a generator of its own, which is quicker than NumPy's.
"""

import numba
import numpy as np

from benchmarks.peers.bandits_numba import inline, parallel

_U = np.uint64


@inline
def _word(state):
    """SplitMix64."""
    state[0] += _U(0x9E3779B97F4A7C15)
    x = (state[0] ^ state[0] >> _U(30)) * _U(0xBF58476D1CE4E5B9)
    x = (x ^ x >> _U(27)) * _U(0x94D049BB133111EB)
    return x ^ x >> _U(31)


@inline
def _uniform(state):
    return (np.int64(_word(state) >> _U(11)) + 0.5) * 2.0**-53


@inline
def _start(given, run):
    """A run's generator, and the means and gaps in a random order, which breaks its ties."""
    state = np.full(1, run, np.uint64)
    state[0] = _word(state)
    means = given.copy()
    for i in range(1, len(means)):
        j = int(_uniform(state) * (i + 1))
        means[i], means[j] = means[j], means[i]
    return state, means, means - means.min()


@parallel
def ucb(given, rounds, runs):
    """For at most 1024 arms."""
    regret, arms = np.zeros(runs), len(given)
    widths = np.sqrt(2 * np.log(np.arange(1, rounds + 1)))
    for run in numba.prange(runs):
        pulls, wins, mean, root = np.zeros(arms), np.zeros(arms), np.zeros(arms), np.zeros(arms)
        (state, means, gaps), paid = _start(given, run), 0.0
        for t in range(rounds):
            arm, best, width = t, 0, widths[t]
            if t >= arms > 16:
                # With the arm in the last 10 bits of its bound, this loop uses vector instructions.
                for i in range(arms):
                    bits = np.float64(mean[i] + width * root[i]).view(np.int64)
                    best = max(best, bits & ~1023 | i)
                arm = best & 1023
            elif t >= arms:
                highest = -1.0
                for i in range(arms):
                    bound = mean[i] + width * root[i]
                    if bound > highest:
                        arm, highest = i, bound
            paid += gaps[arm]
            pulls[arm] += 1
            wins[arm] += _uniform(state) >= means[arm]
            mean[arm], root[arm] = wins[arm] / pulls[arm], np.sqrt(1 / pulls[arm])
        regret[run] = paid
    return regret


@inline
def _kl_bound(wins, fails, allowed):
    """The largest q with -wins ln q - fails ln(1 - q) <= allowed[0], and its two logarithms."""
    limit, level = allowed
    if fails == 0:
        return 1.0, 0.0, -1e300
    r = wins / (wins + fails)
    width = np.sqrt(2 * level / fails * r)
    log_rest = np.log(1 - r) - level / fails - width * r / (r + width * (0.14 + 0.36 * r) + 1e-300)
    while True:
        q = 1 - np.exp(log_rest)
        log_q = np.log(q)
        step = (limit + wins * log_q + fails * log_rest) / (wins * (1 - q) / q - fails)
        log_rest += step
        if abs(step) < 1e-4:
            return q - step * (1 - q), log_q - step * (1 - q) / q, log_rest


@parallel
def kl_ucb(given, rounds, runs):
    """Solves for the last arm played, and then only for an arm that beats the best so far."""
    regret, arms = np.zeros(runs), len(given)
    logs = np.log(np.maximum(np.arange(rounds + 1), 1))
    for run in numba.prange(runs):
        wins, fails, entropy = np.zeros(arms), np.zeros(arms), np.zeros(arms)
        (state, means, gaps), paid, arm = _start(given, run), 0.0, 0
        for t in range(rounds):
            level = logs[t + 1]
            if t < arms:
                arm = t
            else:
                last = arm
                q, log_q, log_rest = _kl_bound(wins[arm], fails[arm], (entropy[arm] + level, level))
                for i in range(arms if q < 1 else 0):
                    inside = -wins[i] * log_q - fails[i] * log_rest < entropy[i] + level - 1e-6
                    if (inside or wins[i] * (1 - q) > fails[i] * q) and i != last:
                        arm = i
                        q, log_q, log_rest = _kl_bound(
                            wins[i], fails[i], (entropy[i] + level, level)
                        )
                        if q == 1:
                            break
            paid += gaps[arm]
            lost = _uniform(state) < means[arm]
            wins[arm] += 1 - lost
            fails[arm] += lost
            w, f = int(wins[arm]), int(fails[arm])
            entropy[arm] = (w + f) * logs[w + f] - w * logs[w] - f * logs[f]
        regret[run] = paid
    return regret


def _ziggurat(layers=256, edge=3.6541528853610088, area=4.92867323399e-3):
    """The widths of layers of equal area under exp(-x^2 / 2), from the bottom up."""
    widths = [area / np.exp(-(edge**2) / 2), edge]
    for _ in range(layers - 2):
        widths.append(np.sqrt(-2 * np.log(area / widths[-1] + np.exp(-(widths[-1] ** 2) / 2))))
    return np.array([*widths, 0.0])


_WIDTHS = _ziggurat()
_HEIGHTS = np.exp(-(_WIDTHS**2) / 2)


@inline
def _normal(state):
    while True:
        word = _word(state)
        layer = np.int64(word & _U(255))
        x = (np.int64(word) >> 11) * 2.0**-52 * _WIDTHS[layer]
        if abs(x) < _WIDTHS[layer + 1]:
            return x
        if layer == 0:
            while True:
                beyond = -np.log(_uniform(state)) / _WIDTHS[1]
                if -2 * np.log(_uniform(state)) > beyond * beyond:
                    return np.copysign(_WIDTHS[1] + beyond, x)
        height = _HEIGHTS[layer] + _uniform(state) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
        if height < np.exp(-x * x / 2):
            return x


@inline
def _gamma(d, c, state):
    """Marsaglia and Tsang's method, with d = shape - 1/3 and c = 1 / sqrt(9 d)."""
    while True:
        z = _normal(state)
        v, u = (1 + c * z) ** 3, _uniform(state)
        if v > 0 and (u < 1 - 0.0331 * z**4 or np.log(u) < z * z / 2 + d * (1 - v + np.log(v))):
            return d * v


@parallel
def thompson(given, rounds, runs):
    regret, arms = np.zeros(runs), len(given)
    for run in numba.prange(runs):
        d, c = np.full((arms, 2), 2 / 3), np.full((arms, 2), 6**-0.5)
        (state, means, gaps), paid = _start(given, run), 0.0
        for _ in range(rounds):
            arm, best = 0, -1.0
            for i in range(arms):
                odds = _gamma(d[i, 0], c[i, 0], state) / _gamma(d[i, 1], c[i, 1], state)
                if odds > best:
                    arm, best = i, odds
            paid += gaps[arm]
            lost = int(_uniform(state) < means[arm])
            d[arm, lost] += 1
            c[arm, lost] = 1 / np.sqrt(9 * d[arm, lost])
        regret[run] = paid
    return regret
