# Copy this to .github/workflows/graphparity.yml, beside a graphparity.toml and its golden/ folder.
name: graphparity

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: graphparity-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest # or your own runner with an accelerator; then add --device cuda below
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip

      - name: Install
        run: pip install -r requirements.txt # it lists graphparity, and pins torch and transformers

      # Models are cached. Inductor's output is not, so that each run tests today's compiler.
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: graphparity-models-${{ hashFiles('graphparity.toml', 'golden/*.json') }}

      - name: Restore the last result from main
        uses: actions/cache/restore@v5
        with:
          path: parity/gate.json
          key: graphparity-result-${{ github.sha }}
          restore-keys: graphparity-result-

      # The summary appears on the run's page by itself.
      - name: Gate
        run: |
          earlier=()
          if [ -f parity/gate.json ]; then
            mv parity/gate.json "$RUNNER_TEMP/earlier.json"
            earlier=(--compare "$RUNNER_TEMP/earlier.json")
          fi
          graphparity gate --json parity/gate.json --junit parity/gate.xml "${earlier[@]}"

      - name: Keep the result for later runs
        if: github.event_name == 'push'
        uses: actions/cache/save@v5
        with:
          path: parity/gate.json
          key: graphparity-result-${{ github.sha }}

      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: graphparity
          path: parity/
