name: own
cases:
  - {id: a, input: refund, expected: billing, category: billing}
  - {id: b, input: invoice, expected: billing, category: billing}
  - {id: c, input: charge, expected: billing, category: billing}
  - {id: d, input: crash, expected: bug, category: bug}
  - {id: e, input: freeze, expected: bug, category: bug}
  - {id: f, input: typo, expected: bug, category: bug}
task: {function: "app:route", system_file: prompt.md}
scorers:
  - function: checks:right_team
  - function: checks:brevity
