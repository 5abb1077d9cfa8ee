"""Our transformer inside other programs. Only these modules import their host."""
