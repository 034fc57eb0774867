"""Explanations of a regression: blame, mutation testing, and the search of a run history."""
