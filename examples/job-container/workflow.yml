name: Profile a kernel

on:
  workflow_dispatch:
    inputs:
      source:
        description: CUDA source, with a main()
        required: true

permissions: {}

jobs:
  ncu:
    runs-on: cuda
    container: nvidia/cuda:12.4.0-devel-ubuntu22.04
    timeout-minutes: 10
    steps:
      - name: Compile
        env:
          SOURCE: ${{ inputs.source }}
        run: |
          printf '%s\n' "$SOURCE" > kernel.cu
          nvcc -O3 -lineinfo -arch=native -o kernel kernel.cu
      - name: Profile
        run: |
          ncu --csv --log-file counters.csv ./kernel
          grep -q 'Kernel Name' counters.csv
      - uses: actions/upload-artifact@v4
        with:
          name: counters
          path: counters.csv
