"""stable-diffusion.cpp's benchmark protocol."""

from dataclasses import replace

from zimage.request.request import Request

BENCH_STEPS = 40
WARM_UP_STEPS = 5
PICTURE_STEPS = 8


def bench_request(request: Request, steps: int = BENCH_STEPS) -> Request:
    """Returns the protocol's picture, at this request's size."""
    return replace(request, prompt="a lovely cat", steps=steps, seed=42, guidance=0)
