name: Documentation

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: docs-${{ github.ref }}
  cancel-in-progress: true

jobs:
  render:
    strategy:
      fail-fast: false
      matrix:
        part: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
        include:
          - gpu: t4 # for every part, unless a later line says otherwise
          - { part: 1, gpu: t4-quad }
          - { part: 2, gpu: a10g }
          - { part: 3, gpu: a10g }
          - { part: 4, gpu: a10g }
          - { part: 5, gpu: a10g }
          - { part: 6, gpu: a10g }
    runs-on: ${{ matrix.gpu }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Render this part
        run: |
          printf 'PART=%s\nPARTS=15\n' ${{ matrix.part }} > "$RUNNER_TEMP/render.env"
          docker run --rm $GPU_FLAG --env-file "$RUNNER_TEMP/render.env" \
            --volume "$PWD:/src" --workdir /src ghcr.io/acme/docs-builder:1 make html
      - uses: actions/upload-artifact@v4
        with:
          name: html-${{ matrix.part }}
          path: build/html

  publish:
    if: github.event_name == 'push'
    needs: render
    runs-on: publish
    environment: website
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: html-*
          merge-multiple: true
          path: site
      - run: ci/publish.sh site
        env:
          SITE_TOKEN: ${{ secrets.SITE_TOKEN }}
