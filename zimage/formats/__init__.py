"""Quantised formats: their layouts, and the PyTorch code that defines their bits."""
