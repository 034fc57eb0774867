name: long
cases:
  - {id: a, input: refund, expected: billing, category: billing, must_pass: true}
  - {id: b, input: invoice, expected: billing, category: billing}
  - {id: c, input: crash, expected: bug, category: bug}
  - {id: d, input: essay, expected: other, category: other}
  - {id: e, input: raise, expected: other, category: other}
task: {function: "app:route", system_file: prompt.md}
scorers:
  - exact: {field: team}
gate: {max_errors: 20}
