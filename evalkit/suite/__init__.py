"""The `Suite` class, the suite file format, and iteration on a suite's prompt."""
