name: frozen
cases:
  - {id: a, input: "Où?", expected: here, category: place}
  - {id: b, input: "When?", expected: now, category: time}
task: {model: claude-sonnet-5-6, system: Answer in one word.}
scorers:
  - exact
  - judge: {criteria: {tone: {0: Rude, 1: Polite}}, name: manner}
