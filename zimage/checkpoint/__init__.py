"""Files to named tensors: where they come from, what they are called, and how they are read."""
