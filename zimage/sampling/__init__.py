"""Samplers, schedules, guidance and noise. They know no model, only a function `denoise(x, sigma)`."""
