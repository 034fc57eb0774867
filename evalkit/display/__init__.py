"""Charts and HTML rendering of DataFrames and results, independent of how those were computed."""
