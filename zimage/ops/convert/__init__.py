"""Conversions between float types and quantised formats."""
