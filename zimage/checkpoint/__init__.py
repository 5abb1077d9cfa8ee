"""Turns files into named tensors: where the files come from, what the tensors are called, and how they are read."""
