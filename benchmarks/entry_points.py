"""A typical call of every public function that runs on the device.

The GPU suite compiles each call, and the tests trace each under strict promotion. A call is a
function and its arguments, of which the first is the one to differentiate in.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxpot as jp

SIDE, ROWS, LENGTH, ARMS = 16, 256, 512, 10


def _normal(*shape):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape))


def potentials(potential):
    y, labels, key = _normal(ROWS, LENGTH), jnp.zeros(ROWS, jnp.int32), jax.random.key(0)
    p = jnp.full((ROWS, LENGTH), 1 / LENGTH, float)
    for name in "probabilities", "log_probabilities", "normalizer", "dual":
        yield f"Potential.{name}", (getattr(potential, name), y)
    yield "Potential.loss", (potential.loss, y, labels)
    yield "Potential.top_k", (lambda y: potential.top_k(y, 4), y)
    yield "Potential.regularizer", (potential.regularizer, p)
    yield "Potential.divergence", (potential.divergence, p, p)
    yield "Potential.sample", (lambda y, key: potential.sample(key, y), y, key)

    def descend(gradient, p):
        optimizer = jp.mirror_descent(potential, 0.1)
        return optimizer.update(gradient, optimizer.init(p), p)[0]

    yield "mirror_descent", (descend, y, p)
    linear_loss = functools.partial(jp.nn.linear_loss, potential, labels=labels)
    yield "nn.linear_loss", (linear_loss, _normal(len(labels), 64), _normal(8192, 64))
    attention = functools.partial(jp.nn.attention, potential=potential, is_causal=True)
    yield "nn.attention", (attention, *[_normal(2, 128, 4, 64)] * 3)


def chains(potential):
    labels, key = jnp.zeros((32, 64), jnp.int32), jax.random.key(0)
    model = _normal(32, 64, 17), _normal(17, 17), jnp.arange(32, 64)

    def call(name, *arguments):
        def function(scores, transitions, lengths, *arguments):
            found = getattr(jp.nn.Chain(scores, transitions, lengths, potential=potential), name)
            return found(*arguments) if callable(found) else found

        return f"nn.Chain.{name}", (function, *model, *arguments)

    for name in "log_partition", "marginals", "entropy", "most_probable":
        yield call(name)
    yield call("log_probability", labels)
    yield call("loss", labels)
    yield call("top_k", 4)
    yield call("sample", key)


def learners(learner):
    state, key = learner.init(ARMS, 1000), jax.random.key(0)
    arm, loss = jax.eval_shape(learner.sample, state, key), 0.5
    arm = jnp.arange(learner.plays).reshape(arm.shape)
    is_full = isinstance(learner.estimator, jp.bandits.FullInformation)
    loss = jnp.full((ARMS,) if is_full else arm.shape, loss, float)

    def simulate(means, key):
        return jp.bandits.simulate(learner, jp.bandits.Bernoulli(means), 1000, 1024, key=key).regret

    yield "bandits.INF.probabilities", (learner.probabilities, state)
    yield "bandits.INF.sample", (learner.sample, state, key)
    yield "bandits.INF.update", (lambda loss, *rest: learner.update(*rest, loss), loss, state, arm)
    yield "bandits.simulate", (simulate, jnp.linspace(0.3, 0.7, ARMS), key)


def baselines():
    """A round by hand, which calls every method."""

    def play(loss, learner, key):
        state, where = learner.init(ARMS), jnp.arange(ARMS) > 0
        state = learner.update(state, learner.sample(state, key, where=where), loss)
        return learner.probabilities(state, where=where)

    for name in "ucb", "kl_ucb", "thompson":
        learner = getattr(jp.bandits, name)()
        yield f"bandits.{name}", (play, jnp.asarray(0.5), learner, jax.random.key(0))


def contextual():
    key, context, experts = jax.random.key(0), _normal(8), _normal(16, ARMS, 8)

    def one_round(context, learner, state, key):
        arm = learner.sample(state, key, context=context)
        return learner.update(state, arm, 0.5, context=context)

    names = "square_cb", "greedy", "lin_ucb"
    made = {name: getattr(jp.bandits, name)(features=8) for name in names}
    made["exp4"] = jp.bandits.exp4(lambda x: jax.nn.softmax(experts @ x), experts=16)
    for name, learner in made.items():
        yield f"bandits.{name}", (one_round, context, learner, learner.init(ARMS), key)


def grid(regions="Bethe", side=SIDE):
    """A spin glass: its energies, and its graph."""
    edges, shape = jp.lattice((side, side)), (side, side)
    scopes, states, energies = jp.ising(edges, 0.5 * _normal(len(edges)), _normal(side**2))
    clusters = "bethe" if regions == "Bethe" else jp.plaquettes(shape)
    return energies, jp.RegionGraph(scopes, states, clusters)


def inference(energies, graph):
    labels = jnp.zeros((4, len(graph.structure.states)), jnp.int32)
    edges = graph.structure.scopes[0]

    def on_model(function, *arguments):
        return lambda energies, graph, *rest: function(graph, energies, *rest), *model, *arguments

    def solve(graph, energies):
        return jp.solve(graph, energies, throw=False).marginals

    def relax(graph, energies):
        return jp.relax(graph, energies, jp.Tsallis(1.5), throw=False).marginals

    def specific_heat(graph, energies):
        return jp.linear_response(graph, energies).specific_heat()

    def crf(loss):
        def call(energies, graph, labels):
            return loss(jp.nn.CRF(lambda energies: energies, graph), energies, labels)

        return call, *model, labels[0]

    def flux(graph, energies):
        return jp.equilibria.accumulated_flux(graph, jp.diffuse(graph, energies, 10))

    model = energies, graph
    yield "ising", (lambda couplings: jp.ising(edges, couplings).energies, _normal(len(edges)))
    yield "potts", (lambda x: jp.potts(edges, x, states=3).energies, _normal(len(edges)))
    yield "solve", on_model(solve)
    yield "diffuse", on_model(lambda *model: jp.diffuse(*model, 100).marginals)
    yield "relax", on_model(relax)
    yield "linear_response", on_model(specific_heat)
    yield "log_weight", on_model(jp.log_weight, labels)
    yield "log_likelihood", on_model(jp.log_likelihood, labels)
    yield "log_pseudolikelihood", on_model(jp.log_pseudolikelihood, labels)
    yield "without_padding", on_model(jp.without_padding, labels[0] == 0)
    yield "nn.CRF.loss", crf(jp.nn.CRF.loss)
    yield "nn.CRF.marginal_loss", crf(jp.nn.CRF.marginal_loss)
    for name in "potential", "solve_variational", "solve_free_energy":
        yield f"equilibria.{name}", on_model(getattr(jp.equilibria, name))
    yield "equilibria.accumulated_flux", on_model(flux)


def structured():
    """Each kind of factor, in a diffusion; and decoding."""
    edges, kinds, count = jp.lattice((4, 4)), jp.factors, 16
    rows, singles = np.arange(count).reshape(4, 4), np.arange(count)[:, None]
    labels, bits = jp.RegionGraph([edges, singles], 8), jp.RegionGraph([rows, singles], 2)
    models = {
        "Potts": (kinds.Potts(1.0), labels),
        "TruncatedLinear": (kinds.TruncatedLinear(1.0, 3), labels),
        "Shared": (kinds.Shared(_normal(8, 8)), labels),
        "Parity": (kinds.Parity(), bits),
        "Cardinality": (kinds.Cardinality(_normal(5)), bits),
        "NoisyOr": (kinds.NoisyOr(0.5, 0.1), bits),
        "Max": (kinds.Max(), bits),
    }

    def call(method, factor, graph):
        energies = [factor, _normal(count, graph.structure.states[0])]
        return lambda energies, graph: method(graph, energies), energies, graph

    for name, model in models.items():
        yield f"factors.{name}", call(lambda *model: jp.diffuse(*model, 20).marginals, *model)
    yield "factors.expand", call(jp.factors.expand, *models["Potts"])
    yield "most_probable", call(functools.partial(jp.most_probable, steps=20), *models["Potts"])


def fields(graph):
    def call(name, *fields):
        function = getattr(jp.equilibria, name)
        return f"equilibria.{name}", (
            lambda field, graph, *rest: function(graph, field, *rest),
            fields[0],
            graph,
            *fields[1:],
        )

    field, flux = (jp.equilibria.Field.normal(graph, jax.random.key(0), n) for n in (0, 1))
    names = """
        bethe_kikuchi_flux c consistent d entropy free_energy gbp_flux gibbs marginals mu
        mu_adjoint psi retract weakly_consistent zeta zeta_adjoint
    """
    for name in names.split():
        yield call(name, field)
    for name in "homologous", "mean_energy", "variational_free_energy":
        yield call(name, field, field)
    yield call("delta", flux)
    small = grid(side=2)[1]
    beliefs = jp.equilibria.Field.zeros(small) + 0.5
    yield "equilibria.global_measure", (lambda p: jp.equilibria.global_measure(small, p), beliefs)
    yield "equilibria.pairing", (jp.equilibria.pairing, field, field)


def calls():
    """Every call by the public name that it tries, each with one potential, learner or graph."""
    energies, graph = grid()
    return {
        **dict(potentials(jp.Tsallis(1.5))),
        **dict(chains(jp.Exponential())),
        **dict(learners(jp.bandits.tsallis_inf())),
        **dict(baselines()),
        **dict(contextual()),
        **dict(inference(energies, graph)),
        **dict(structured()),
        **dict(fields(graph)),
    }
