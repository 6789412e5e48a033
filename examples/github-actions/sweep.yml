# Stops any pod that never came up and whose runner has vanished.
name: Sweep GPU pods

on:
  schedule:
    - cron: "17,47 * * * *"
  workflow_dispatch:

permissions: {}

jobs:
  sweep:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - name: Install podguard
        env:
          SOURCE: ${{ vars.PODGUARD_SOURCE }}
        run: pipx install "$SOURCE"

      - name: Sweep the account
        env:
          RUNPOD_API_KEY: ${{ secrets.RUNPOD_API_KEY }}
        run: podguard sweep --account
