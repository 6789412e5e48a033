# From the repository's root: make pyz && sky jobs launch examples/skypilot.yaml
name: train
num_nodes: 1

resources:
  accelerators: [L4:1, A40:1, A100:1]
  job_recovery:
    strategy: EAGER_NEXT_REGION
    # At most three machines. `recover_on_exit_codes` has no such limit, so do not add it.
    max_restarts_on_errors: 2

workdir: examples
file_mounts:
  ~/podguard-entrypoint.pyz: dist/podguard-entrypoint.pyz

setup: pip install torch

# Without these options, the entrypoint would stop a RunPod or Vast.ai pod behind SkyPilot's back.
run: python3 ~/podguard-entrypoint.pyz --on-fail exit --on-exit exit -- python train.py
