# The same replies, graded by Claude. Needs ANTHROPIC_API_KEY.
name: support-replies # the same suite and scorer names, so that both graders share their labels
cases: cases.jsonl

task:
  column: reply

scorers:
  - judge:
      rubric: rubric.yaml
      name: quality
