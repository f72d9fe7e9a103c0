"""What every layer shares: `Estimate`, `Status`, arguments, pytrees and derivative rules."""
