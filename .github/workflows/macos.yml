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

  # The package as an app gets it, on ExecuTorch's own frameworks.
  package:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: swift build -c release
      - run: xcodebuild build -scheme AneLlama -destination generic/platform=iOS
      - run: xcodebuild build -scheme AneLlama -destination "generic/platform=iOS Simulator" ARCHS=arm64
      - run: make .venv/installed
      - run: .venv/bin/ane-llama export -c HuggingFaceTB/SmolLM2-135M-Instruct -n smol.pte --coreml-quantize c4w --calibration_tokens 2048 --compute_units cpu_only
      # This fails if the linker has dropped the Core ML backend.
      - run: swift run -c release Example smol.pte
