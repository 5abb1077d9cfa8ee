"""A ComfyUI node. Only `node.py` and `patcher.py` import ComfyUI, so the rest can be tested without it."""
