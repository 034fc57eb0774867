"""Planning, launching and executing a suite's trials."""
