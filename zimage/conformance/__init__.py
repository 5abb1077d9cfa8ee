"""Checks, times and lists the ops, by walking their declarations."""
