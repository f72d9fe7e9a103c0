"""Everything that reads a jaxpr: users' functions as pytrees, and where they may jump."""
