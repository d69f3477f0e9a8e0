"""A prepared Model, rearranged for the CPU backend."""
