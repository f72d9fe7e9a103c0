"""Settings for the tests and the doctests."""

import jax
import jax.numpy as jnp
import pytest

import jaxmc

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, mc=jaxmc, key=jax.random.key(0))
