"""Measuring how far an engine disagrees with itself."""
