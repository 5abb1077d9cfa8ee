"""Puts a checkpoint's networks on a device: in which formats, and which layers stay there."""
