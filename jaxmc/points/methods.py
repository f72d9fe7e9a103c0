"""The point sets, by the names that `method=` takes."""

from jaxmc.points.antithetic import Antithetic
from jaxmc.points.independent import Independent
from jaxmc.points.sobol import Sobol

POINT_SETS = {"mc": Independent(), "antithetic": Antithetic(), "sobol": Sobol()}
