name: Find a slowdown

on:
  workflow_dispatch:
    inputs:
      fast:
        description: A commit from before the slowdown
        required: true
      slow:
        description: A commit that has it
        required: true

permissions:
  contents: read

jobs:
  bisect:
    runs-on: [self-hosted, a100-host]
    environment: benchmarks
    timeout-minutes: 2880
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: '"$CONDA_EXE" env create --prefix "$RUNNER_TEMP/env" --file environment.yml'
      - name: Bisect
        env:
          FAST: ${{ inputs.fast }}
          SLOW: ${{ inputs.slow }}
        run: |
          mkdir results
          git bisect start "$SLOW" "$FAST"
          git bisect run "$CONDA_EXE" run --prefix "$RUNNER_TEMP/env" ci/is-fast.sh results
          git bisect log > results/bisect.log
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: results
