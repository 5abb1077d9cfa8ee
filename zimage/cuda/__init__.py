"""NVRTC, the cubin cache, launches and graphs. This layer knows no op, and imports cuda-python only when used."""
