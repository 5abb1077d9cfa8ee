"""LoRA files: what their keys mean, and what they add to which weights."""
