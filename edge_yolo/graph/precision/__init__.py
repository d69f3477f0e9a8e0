"""FP16 and INT8, written into a prepared Model's graph."""
