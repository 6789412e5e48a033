# Runs the tests on a rented GPU. docs/ci-and-agents.md says what it needs.
name: GPU tests

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install podguard
        env:
          SOURCE: ${{ vars.PODGUARD_SOURCE }}
        run: pipx install "$SOURCE"

      - name: Test on a GPU
        env:
          RUNPOD_API_KEY: ${{ secrets.RUNPOD_API_KEY }}
          PODGUARD_HOME: ${{ runner.temp }}/podguard
        # With exec, the signals of a cancellation reach podguard.
        run: >
          exec podguard run --gpu any --budget 1 --boot-timeout 15m --timeout 20m --linger 2m
          --output "$RUNNER_TEMP/results" -- python -m pytest --junitxml=junit.xml

      - name: Leave no pod
        if: always()
        env:
          RUNPOD_API_KEY: ${{ secrets.RUNPOD_API_KEY }}
          # This job's own store, so that other runs on the same machine are spared.
          PODGUARD_HOME: ${{ runner.temp }}/podguard
        run: podguard cancel --all --discard

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-tests
          path: ${{ runner.temp }}/results
