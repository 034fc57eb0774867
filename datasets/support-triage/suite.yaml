# Routes tickets with a local embedding model, so it needs no API key.
name: support-triage
cases: cases.jsonl # paths are relative to this file

task:
  function: router:route # route() in router.py
  system_file: prompt.md # passed to the function as `prompt`

scorers:
  - fields: [category] # the output's `category` must equal the case's `expected_category`

gate: # these are the defaults
  max_drop: 0.02 # blocks a fall of over two points from the baseline
  max_category_drop: 0.10 # or of over ten in one category
  # min_pass_rate: 0.80 # a floor, whatever the baseline says
