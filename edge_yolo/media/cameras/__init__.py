"""Live sources, and each way of capturing one."""
