name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make native
      - run: make test
      # Hosted Macs have no usable Neural Engine, and asking for it can hang.
      - run: make device-check ARGS="--compute_units cpu_only --shapes 32,992"
      - if: always()
        run: cat device-report.md >> "$GITHUB_STEP_SUMMARY"
