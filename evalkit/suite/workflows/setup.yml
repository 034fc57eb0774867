      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install evalkit
        env:
          GIT_TOKEN: ${{ secrets.EVALKIT_GIT_TOKEN }} # if evalkit's repository is private
          GIT_HELPER: '!f() { echo username=x-access-token; echo "password=$GIT_TOKEN"; }; f'
        run: |
          requirements="$SUITE/<< requirements >>"
          origin=$(sed -nE '/^[^#]*evalkit/ s|.*git\+([a-z]+://[^/]+)/.*|\1|p' "$requirements" | head -1)
          if [ -n "$GIT_TOKEN" ] && [ -n "$origin" ]; then
            # Git gives the token to that server alone. It is in no URL, file or log.
            server=$(echo "$origin" | sed -E 's|^ssh://git@([^:]+).*|https://\1|')
            export GIT_CONFIG_GLOBAL="$RUNNER_TEMP/evalkit.gitconfig"
            git config --global credential.helper ""
            git config --global "credential.$server.helper" "$GIT_HELPER"
            git config --global "url.$server/.insteadOf" "$origin/"
          fi
          if ! python -m pip install --quiet -r "$requirements"; then
            echo "::error::The install failed. A private git URL needs the secret EVALKIT_GIT_TOKEN."
            exit 2
          fi
          if ! command -v evalkit; then
            echo "::error::Say where evalkit is installed from, in $requirements."
            exit 2
          fi
{% if "command" in task or "http" in task %}
      # INSTALL YOUR APP'S RUNTIME AND DEPENDENCIES HERE, in both the gate and the nightly workflow.
      # The steps above install only evalkit. For example:
      # - uses: actions/setup-node@v6
      # - run: npm ci
      # or:
      # - uses: ruby/setup-ruby@v1
      #   with:
      #     bundler-cache: true
      # Add any environment variables that the app needs to `env` of the Check step.
{% if "http" in task and "start_command" not in task %}
      # Then start the app's server here, or set `start_command` in the suite file.
{% endif %}
{% endif %}
      - name: Cache the embedding model
        uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: evalkit-model-<< revision >>
