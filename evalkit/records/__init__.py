"""Plain records of runs and trials, and the aggregates computed from them."""
