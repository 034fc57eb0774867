# Grades recorded replies with a local scorer, so it needs no API key.
name: support-replies
cases: cases.jsonl

task:
  column: reply # the outputs already exist, in this column

scorers:
  - function: grader:quality # quality() in grader.py
