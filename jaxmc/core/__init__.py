"""What every layer shares: results, faults, user functions and special functions."""
