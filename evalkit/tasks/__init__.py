"""Tasks: the systems under test, which produce one output for each case."""
