name: Kernel profile

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  profile:
    runs-on: [self-hosted, linux, mi250x]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - run: cmake -B build -DWITH_HIP=ON && cmake --build build --parallel 8
      - run: rocprofv3 --kernel-trace --output-directory traces -- build/solver cases/channel.toml
      - uses: actions/upload-artifact@v4
        with:
          name: traces
          path: traces
          if-no-files-found: error

  record:
    needs: profile
    runs-on: [self-hosted, linux, cpu]
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: traces
          path: traces
      - run: python3 ci/record_timings.py traces
        env:
          TIMINGS_DATABASE: ${{ secrets.TIMINGS_DATABASE }}
