"""Low-level helpers that the other packages share."""
