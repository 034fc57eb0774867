# The same cases and prompt on Claude. Needs ANTHROPIC_API_KEY.
name: support-triage-claude # a suite's name picks its baseline file
cases: cases.jsonl

task:
  model: claude-haiku-5-5
  system_file: prompt.md # each case's `input` is the user message
  schema: # structured output: the reply is JSON of this shape
    type: object
    properties:
      category:
        type: string
        enum: [billing, login, calendar, reminders, bug, privacy, feedback]
    required: [category]
    additionalProperties: false

scorers:
  - fields: [category]
