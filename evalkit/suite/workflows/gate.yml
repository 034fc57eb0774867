# Blocks a pull request that makes the suite worse, or that leaves its baseline out of date.
name: << name >>-gate

# There is no `paths` filter. Any file may shape the outputs, and a required check that GitHub
# skips never reports. Instead, --affected calls a model only for the cases that a change affects.
on:
  pull_request:
  merge_group:
    types: [checks_requested]

permissions:
  contents: read
  pull-requests: write # for the comment; a fork's run gets only the job summary

concurrency:
  group: << name >>-gate-${{ github.ref }}
  cancel-in-progress: true

env:
  SUITE: << suite >>

jobs:
  gate:
    name: << name >>-gate # the check to require
    runs-on: ubuntu-latest
    timeout-minutes: 50
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # --base reads the baseline at an earlier commit
          persist-credentials: false
{% include "setup.yml" %}
      - name: Check
        env:
{% include "keys.yml" %}
          GITHUB_TOKEN: ${{ github.token }}
          # What this commit was merged onto, however far the branch has moved since. A queue that
          # rebases makes no merge commit, so it says.
          BASE: ${{ github.event.merge_group.base_sha || 'HEAD^1' }}
        run: |
          base=$(git rev-parse --short "$BASE")
          evalkit check "$SUITE" --affected --base "$base" --blame --comment \
            --report "$RUNNER_TEMP/evalkit" --junit "$RUNNER_TEMP/evalkit/junit.xml"
{% include "upload.yml" %}
