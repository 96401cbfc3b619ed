"""Tsallis-INF as one would first write it in JAX: a scan over rounds, under a vmap over runs."""

import functools

import jax
import jax.numpy as jnp


@functools.partial(jax.jit, static_argnums=(1, 2))
def tsallis_inf(means, rounds, runs, key):
    def play(carry, t):
        sums, x, regret, key = carry
        key, arm_key, loss_key = jax.random.split(key, 3)
        scale = jnp.sqrt(t)
        top = sums.min() - scale
        for _ in range(3):
            root = scale / (sums - jnp.minimum(x, top))
            mass = jnp.sum(root**2)
            x = jnp.minimum(x, top) - scale * mass * (jnp.sqrt(mass) - 1) / jnp.sum(root**3)
        p = (scale / (sums - jnp.minimum(x, top))) ** 2
        arm = jax.random.choice(arm_key, len(means), p=p)
        loss = jax.random.bernoulli(loss_key, means[arm])
        return (sums.at[arm].add(loss / p[arm]), x, regret + p @ (means - means.min()), key), None

    def run(key):
        start = jnp.zeros_like(means), -jnp.sqrt(jnp.float32(len(means))), jnp.float32(0), key
        return jax.lax.scan(play, start, jnp.arange(1.0, rounds + 1))[0][2]

    return jax.vmap(run)(jax.random.split(key, runs))
