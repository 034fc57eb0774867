"""Deciding whether a run is worse than its baseline, and why."""
