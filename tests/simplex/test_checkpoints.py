"""A `LearnedTsallis` loads as the alpha that was saved, or not at all."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

LIMITS = [(1, 2), (0.5, 2), (1, 3)]


def orbax_save(path, tree):
    ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(path, tree)


def orbax_load(path, like):
    return ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(path, like)


FORMATS = pytest.mark.parametrize(
    ("save", "load"),
    [(eqx.tree_serialise_leaves, eqx.tree_deserialise_leaves), (orbax_save, orbax_load)],
)


@FORMATS
def test_only_the_same_limits_load(save, load, tmp_path):
    for i, limits in enumerate(LIMITS):
        save(tmp_path / str(i), jp.LearnedTsallis(1.25, *limits))
    for (i, saved), limits in itertools.product(enumerate(LIMITS), LIMITS):
        like = jp.LearnedTsallis(1.75, *limits)
        if limits == saved:
            assert_allclose(load(tmp_path / str(i), like).alpha, 1.25, rtol=1e-6)
        else:
            with pytest.raises((RuntimeError, ValueError)):
                load(tmp_path / str(i), like)


def test_orbax_sees_the_logit_alone_under_the_default_limits(tmp_path):
    orbax_save(tmp_path / "saved", {"logit": jnp.zeros(())})
    assert orbax_load(tmp_path / "saved", jp.LearnedTsallis(1.75)).alpha == 1.5


def test_weight_decay_and_vmap_keep_the_limits():
    potential = jp.LearnedTsallis(jnp.array([0.75, 2.5]), 0.5, 3)
    optimizer = optax.add_decayed_weights(-1.0)
    gradient = jax.grad(lambda p: 0 * p.alpha.sum())(potential)
    updates, _ = optimizer.update(gradient, optimizer.init(potential), potential)
    decayed = optax.apply_updates(potential, updates)
    assert jax.vmap(lambda p: p.alpha)(decayed).tolist() == [1.75, 1.75]


@FORMATS
def test_a_model_with_other_limits_loads_from_its_logit_alone(save, load, tmp_path):
    """Version 0.2.0 saved no more. These are the steps of the manual."""
    save(tmp_path / "model", {"potential": {"logit": jnp.zeros(())}, "weights": jnp.ones(2)})
    model = {"potential": jp.LearnedTsallis(0.75, 0.5, 3), "weights": jnp.zeros(2)}
    with pytest.raises((RuntimeError, ValueError)):
        load(tmp_path / "model", model)
    loaded = load(tmp_path / "model", model | {"potential": jp.LearnedTsallis()})
    potential = eqx.tree_at(lambda p: p.logit, model["potential"], loaded["potential"].logit)
    assert potential.alpha == 1.75 and loaded["weights"].tolist() == [1, 1]
