"""Prompt improvement and case generation by a writer, which is a model or a function."""
