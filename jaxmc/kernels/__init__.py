"""Everything that knows a backend: barriers, loop shapes, sums, packing, Philox's layout."""
