"""`zimage.accelerate`: our transformer inside a live diffusers pipeline."""
