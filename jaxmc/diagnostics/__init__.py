"""Whether weights and terms can be trusted."""
