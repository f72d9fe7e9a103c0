"""From a key to uniform points: pseudo-random, antithetic and Sobol."""
