"""The summary of a result, and its output formats: HTML report, Markdown, JUnit XML and Slack."""

# Each key names a module of this package that defines `render(summaries) -> str`, and an option of
# `evalkit check`. The value is that option's help text.
FILE_FORMATS = {
    "markdown": "Write the pull request's summary.",
    "junit": "Write JUnit XML.",
}
