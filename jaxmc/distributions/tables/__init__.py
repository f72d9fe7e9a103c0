"""Numerical inversion: an adaptive table for any one-dimensional density or CDF."""
