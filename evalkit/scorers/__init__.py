"""Scorers, which check an output against its case and return named scores."""
