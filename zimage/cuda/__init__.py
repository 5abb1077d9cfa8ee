"""NVRTC, hipRTC, the code's cache, launches and graphs. Nothing here knows an op. cuda-python is imported lazily."""
