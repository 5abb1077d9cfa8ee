"""NVRTC, the cubin cache, launches and graphs. Nothing here knows an op, and cuda-python is imported lazily."""
