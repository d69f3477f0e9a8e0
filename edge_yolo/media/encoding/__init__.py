"""Pictures to H.264, on a hardware encoder where one works, and on to a server."""
