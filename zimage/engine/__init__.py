"""One picture from one model. `generate.py` is the place to start reading."""
