"""Special functions that stay accurate in float32 and compile to vector code."""
