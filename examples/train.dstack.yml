# From the repository's root: make pyz && dstack apply -f examples/train.dstack.yml
type: task
name: train
nodes: 1

resources:
  gpu: L4,A40,A100:1

files:
  - ../dist/podguard-entrypoint.pyz:podguard-entrypoint.pyz
  - train.py:train.py

commands:
  - uv pip install torch
  # Without these options, the entrypoint would stop a RunPod or Vast.ai pod behind dstack's back.
  - python3 podguard-entrypoint.pyz --on-fail exit --on-exit exit -- python train.py

# Do not add `error`: each failure starts `duration` anew, so a mismatch would rent for ever.
retry:
  on_events: [no-capacity]
  duration: 1h
idle_duration: 0s  # a machine that failed the gate is not kept for the next run
