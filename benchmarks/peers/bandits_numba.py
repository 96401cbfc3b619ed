"""The presets as parallel Numba loops in float64, on Bernoulli arms. Each returns pseudo-regrets.

Each loop does only what its learner needs: normalisers start from the last round's, only the drawn
arm's loss is sampled, and only its entry is updated.
"""

import numba
import numpy as np

_FAST = {"cache": True, "fastmath": True, "error_model": "numpy"}
inline = numba.njit(inline="always", **_FAST)
parallel = numba.njit(parallel=True, **_FAST)


@inline
def _least(x):
    low = x[0]
    for i in range(len(x)):
        low = x[i] if x[i] < low else low
    return low


@inline
def _pick(weights, mass):
    rest, arm = np.random.random() * mass - weights[0], 0
    while rest > 0 and arm < len(weights) - 1:
        arm += 1
        rest -= weights[arm]
    return arm


@inline
def _softmax(sums, rate, weights):
    low, mass = _least(sums), 0.0
    for i in range(len(sums)):
        weights[i] = np.exp(rate * (low - sums[i]))
        mass += weights[i]
    return mass


@inline
def _tsallis(sums, scale, x, p):
    """Fill in p = (scale / (sums - x))^2, and return the x at which it sums to 1."""
    top = _least(sums) - scale
    x = min(x, top)
    while True:
        mass = slope = 0.0
        for i in range(len(sums)):
            root = scale / (sums[i] - x)
            p[i] = root * root
            mass += root * root
            slope += root * root * root
        if abs(mass - 1) < 1e-6:
            return x
        x = min(x - scale * mass * (np.sqrt(mass) - 1) / slope, top)


@inline
def _barrier(sums, scale, x, p):
    """The same for p = scale / (sums - x)."""
    top = _least(sums) - scale
    x = min(x, top)
    while True:
        mass = slope = 0.0
        for i in range(len(sums)):
            p[i] = scale / (sums[i] - x)
            mass += p[i]
            slope += p[i] * p[i]
        if abs(mass - 1) < 1e-6:
            return x
        x = min(x - scale * mass * (mass - 1) / slope, top)


@parallel
def hedge(means, rounds, runs, adaptive):
    regret, arms, gaps = np.zeros(runs), len(means), means - means.min()
    for run in numba.prange(runs):
        sums, weights, paid, mixability = np.zeros(arms), np.empty(arms), 0.0, 0.0
        rate = np.sqrt(8 * np.log(arms) / rounds)
        for _ in range(rounds):
            if adaptive:
                rate = np.log(arms) / max(mixability, 1e-3)
            mass, lost = _softmax(sums, rate, weights), 0.0
            paid += gaps[_pick(weights, mass)]
            for i in range(arms):
                loss = np.float64(np.random.random() < means[i])
                sums[i] += loss
                lost += loss * weights[i]
            if adaptive and lost < mass:
                mixability += lost / mass + np.log1p(lost / mass * np.expm1(-rate)) / rate
        regret[run] = paid
    return regret


@parallel
def exp3(means, rounds, runs):
    regret, arms, gaps = np.zeros(runs), len(means), means - means.min()
    for run in numba.prange(runs):
        sums, weights, paid = np.zeros(arms), np.empty(arms), 0.0
        for t in range(1, rounds + 1):
            mass = _softmax(sums, np.sqrt(np.log(arms) / (arms * t)), weights)
            arm = _pick(weights, mass)
            paid += gaps[arm]
            if np.random.random() < means[arm]:
                sums[arm] += mass / weights[arm]
        regret[run] = paid
    return regret


@parallel
def exp3_ix(means, rounds, runs):
    regret, arms, gaps = np.zeros(runs), len(means), means - means.min()
    rate = np.sqrt(2 * np.log(arms + 1) / (arms * rounds))
    for run in numba.prange(runs):
        sums, weights, paid = np.zeros(arms), np.empty(arms), 0.0
        for _ in range(rounds):
            mass = _softmax(sums, rate, weights)
            arm = _pick(weights, mass)
            paid += gaps[arm]
            if np.random.random() < means[arm]:
                sums[arm] += 1 / (weights[arm] / mass + rate / 2)
        regret[run] = paid
    return regret


@parallel
def tsallis_inf(means, rounds, runs, anytime, reduced_variance):
    regret, arms, gaps = np.zeros(runs), len(means), means - means.min()
    for run in numba.prange(runs):
        sums, p, x, paid = np.zeros(arms), np.empty(arms), -np.sqrt(arms), 0.0
        scale = np.sqrt(rounds / 2)
        for t in range(1, rounds + 1):
            if anytime:
                scale = np.sqrt(t) * (0.5 if reduced_variance else 1.0)
            x = _tsallis(sums, scale, x, p)
            arm = _pick(p, 1.0)
            paid += gaps[arm]
            loss = np.float64(np.random.random() < means[arm])
            if reduced_variance:
                for i in range(arms):
                    sums[i] -= 0.5 * (p[i] < 16 / t)
                loss -= 0.5 * (p[arm] >= 16 / t)
            if loss:
                sums[arm] += loss / p[arm]
        regret[run] = paid
    return regret


@parallel
def log_barrier(means, rounds, runs):
    regret, arms, gaps = np.zeros(runs), len(means), means - means.min()
    scale = np.sqrt(rounds / (2 * arms * np.log(rounds)))
    for run in numba.prange(runs):
        sums, p, x, paid = np.zeros(arms), np.empty(arms), -scale * arms, 0.0
        for _ in range(rounds):
            x = _barrier(sums, scale, x, p)
            arm = _pick(p, 1.0)
            paid += gaps[arm]
            if np.random.random() < means[arm]:
                sums[arm] += 1 / p[arm]
        regret[run] = paid
    return regret


@parallel
def putta_agrawal(means, rounds, runs, option):
    regret, arms, gaps = np.zeros(runs), len(means), means - means.min()
    for run in numba.prange(runs):
        sums, p, q, law = np.zeros(arms), np.empty(arms), np.empty(arms), np.empty(arms)
        x, stability, spent, paid = -1.0, 0.0, 0.0, 0.0
        for t in range(rounds):
            scale = (1 + stability) / arms
            mix = np.sqrt(arms / max(t, 4 * arms)) if option == 1 else arms / (2 * arms + spent)
            x = _barrier(sums, scale, x, p)
            for i in range(arms):
                law[i] = (1 - mix) * p[i] + mix / arms
            arm = _pick(law, 1.0)
            paid += gaps[arm]
            if np.random.random() < means[arm]:
                sums[arm] += 1 / law[arm]
                spent += mix / law[arm]
                x = _barrier(sums, scale, x, q)
                excess, product = 0.0, 1.0
                for i in range(arms):
                    excess += p[i] / q[i] - 1
                    product *= p[i] / q[i]
                stability += scale * (excess - np.log(product))
        regret[run] = paid
    return regret


@inline
def _play_set(means, p, sums, rate):
    """Systematic sampling, with the update of each arm drawn. Returns the mean loss paid."""
    rest, paid = np.random.random(), 0.0
    for i in range(len(p)):
        rest -= p[i]
        if rest < 0:
            rest += 1
            paid += means[i]
            if np.random.random() < means[i]:
                sums[i] += rate / p[i]
    return paid


@parallel
def osmd(means, rounds, runs, plays):
    regret, arms, best = np.zeros(runs), len(means), np.sort(means)[:plays].sum()
    for run in numba.prange(runs):
        # p = 1 / max(depth - x, 1)^2, and depth is reset to 1 / sqrt(p) after each solve.
        depth, p, paid = np.full(arms, np.sqrt(arms / plays)), np.empty(arms), 0.0
        for _ in range(rounds):
            x, low, high = 0.0, -1.0, np.inf
            while True:
                mass = slope = 0.0
                for i in range(arms):
                    root = 1 / max(depth[i] - x, 1.0)
                    p[i] = root * root
                    mass += root * root
                    slope += 2 * root * root * root * (root < 1)
                if abs(mass - plays) < 1e-6:
                    break
                low, high = (x, high) if mass < plays else (low, x)
                x -= (mass - plays) / slope
                if not low < x < high:
                    x = (low + high) / 2
            for i in range(arms):
                depth[i] = max(depth[i] - x, 1.0)
            paid += _play_set(means, p, depth, np.sqrt(2 / rounds)) - best
        regret[run] = paid
    return regret


@parallel
def hybrid(means, rounds, runs, plays):
    regret, arms, best = np.zeros(runs), len(means), np.sort(means)[:plays].sum()
    for run in numba.prange(runs):
        sums, p, paid = np.zeros(arms), np.full(arms, plays / arms), 0.0
        error, slope = np.empty(arms), np.empty(arms)
        for t in range(1, rounds + 1):
            rate, change = 2 / np.sqrt(t), 1.0
            # Newton on all of p at once, which needs no inner solve.
            while change > 1e-3:
                shift, slopes, change = np.float64(plays), 0.0, 0.0
                for i in range(arms):
                    root = 0.5 / np.sqrt(p[i])
                    error[i] = -rate * sums[i] + root + np.log(1 - p[i])
                    slope[i] = 1 / (2 * root**3 + 1 / (1 - p[i]))
                    shift -= p[i] + slope[i] * error[i]
                    slopes += slope[i]
                for i in range(arms):
                    step = slope[i] * (error[i] + shift / slopes)
                    change = max(change, abs(step) / min(p[i], 1 - p[i] + 1e-6))
                    p[i] = min(max(p[i] + step, p[i] / 4), (3 + p[i]) / 4, 1 - 1e-12)
            paid += _play_set(means, p, sums, 1.0) - best
        regret[run] = paid
    return regret


PRESETS = {
    "hedge": (hedge, False),
    "adahedge": (hedge, True),
    "exp3": (exp3,),
    "exp3_ix": (exp3_ix,),
    "poly_inf": (tsallis_inf, False, False),
    "tsallis_inf": (tsallis_inf, True, False),
    "tsallis_inf, reduced variance": (tsallis_inf, True, True),
    "log_barrier": (log_barrier,),
    "putta_agrawal 1": (putta_agrawal, 1),
    "putta_agrawal 2": (putta_agrawal, 2),
    "osmd, 3 plays": (osmd, 3),
    "hybrid, 3 plays": (hybrid, 3),
}
