# Catches a model that drifts while the code stands still.
name: << name >>-nightly

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: << name >>-nightly # one at a time, as each run adds to the history of the last

env:
  SUITE: << suite >>

jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    outputs:
      slack: ${{ steps.slack.outcome }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
{% include "setup.yml" %}
      - name: Restore the history
        id: history
        uses: actions/cache/restore@v5
        with:
          path: .evalkit
          key: << name >>/history/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: << name >>/history/
      - name: Check
        id: check
        timeout-minutes: 105 # leaves time to post the trend and save the history
        env:
{% include "keys.yml" %}
        run: >
          evalkit check "$SUITE"
          --comment --report "$RUNNER_TEMP/evalkit" --junit "$RUNNER_TEMP/evalkit/junit.xml"
      - name: Post the trend to Slack
        id: slack
        if: ${{ !cancelled() && steps.history.outcome == 'success' }}
        env:
          SLACK_WEBHOOK_URL: ${{ secrets.SLACK_WEBHOOK_URL }}
          FAILED: ${{ steps.check.outcome != 'success' && 'yes' || '' }}
        run: evalkit notify ${FAILED:+--failed}
      - name: Prune the history
        if: ${{ !cancelled() && steps.history.outcome == 'success' }}
        run: evalkit prune --older-than 90
      - name: Save the history
        if: ${{ !cancelled() && steps.history.outcome == 'success' }}
        uses: actions/cache/save@v5
        with:
          path: .evalkit
          key: ${{ steps.history.outputs.cache-primary-key }}
{% include "upload.yml" %}

  # A job of its own, with nothing to install, so that it outlives whatever stopped the other.
  alarm:
    needs: nightly
    if: ${{ always() && needs.nightly.outputs.slack != 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions: {}
    steps:
      - name: Tell Slack that there is no result
        env:
          SLACK_WEBHOOK_URL: ${{ secrets.SLACK_WEBHOOK_URL }}
        run: |
          webhook=$(echo "$SLACK_WEBHOOK_URL" | tr -d '[:space:]')
          if [ -z "$webhook" ]; then
            echo "SLACK_WEBHOOK_URL is not set, so nothing was posted."
            exit 0
          fi
          log="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
          text="<< name >>-nightly gave no result: it could not start, timed out or was cancelled. $log"
          jq -n --arg text "$text" '{text: $text}' |
            curl --silent --show-error --fail --max-time 20 --retry 2 \
              --header "Content-Type: application/json" --data @- "$webhook"
