"""The result objects of the public API: runs, checks, comparisons and reports."""
