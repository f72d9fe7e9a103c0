"""Tables for SciPy's continuous families, from their log densities alone."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmc as mc
from tests.support import u_error

FAMILIES = {
    "alpha": (3.5,), "anglit": (), "arcsine": (), "argus": (1,), "beta": (2.3, 0.6),
    "betaprime": (5, 6), "bradford": (0.3,), "burr": (10.5, 4.3), "burr12": (10, 4), "cauchy": (),
    "chi": (78,), "chi2": (55,), "cosine": (), "crystalball": (2, 3), "dgamma": (1.1,),
    "dweibull": (2,), "expon": (), "exponnorm": (1.5,), "exponpow": (2.7,), "exponweib": (2.9, 1.9),
    "f": (29, 18), "fatiguelife": (29,), "fisk": (3,), "foldcauchy": (4.7,), "foldnorm": (1.9,),
    "gamma": (0.3,), "genextreme": (-0.1,), "gengamma": (4.4, 3.1), "genlogistic": (0.4,),
    "gennorm": (1.3,), "genpareto": (0.1,), "gompertz": (0.9,), "gumbel_l": (), "gumbel_r": (),
    "halfcauchy": (), "halflogistic": (), "hypsecant": (), "invgamma": (4,), "invgauss": (0.15,),
    "invweibull": (10,), "johnsonsb": (4.3, 3.2), "johnsonsu": (2.5, 2.2), "laplace": (),
    "levy": (), "loggamma": (0.4,), "logistic": (), "loglaplace": (3.2,), "lognorm": (0.9,),
    "loguniform": (0.01, 1.25), "lomax": (1.9,), "maxwell": (), "moyal": (), "nakagami": (5,),
    "norm": (), "pareto": (2.6,), "powerlaw": (0.7,), "rayleigh": (), "rdist": (1.6,),
    "semicircular": (), "skewnorm": (4,), "t": (2.7,), "trapezoid": (0.2, 0.8), "triang": (0.16,),
    "truncnorm": (-1, 2.7), "uniform": (), "wald": (), "weibull_max": (2.9,), "weibull_min": (0.8,),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_family_is_silently_wrong(dtype):
    dists = [getattr(stats, name)(*shapes) for name, shapes in FAMILIES.items()]

    def on_host(which, x):
        return dists[np.asarray(which).item()].logpdf(np.asarray(x, float)).astype(dtype)

    @jax.jit
    def build(which, low, high):
        def log_density(x):
            return jax.pure_callback(on_host, x, which, x, vmap_method="expand_dims")

        return mc.from_log_density(log_density, low, high)

    flagged, tolerance = set(), 1e-6 if dtype == np.float32 else 1e-10
    for which, (name, dist) in enumerate(zip(FAMILIES, dists, strict=True)):
        table = build(which, *np.array(dist.support(), dtype))
        if table.ok:
            assert u_error(table, dist.cdf, dtype) <= tolerance, name
        else:
            flagged.add(name)
    assert not flagged
