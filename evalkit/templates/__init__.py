"""Jinja templates for prompts and rubrics."""
