"""What stands in for a provider and a container runtime on a user's own machine.

All that podguard puts there lies in one folder, which only the user can enter:

    .podguard-runs/code-HASH/          this package
    .podguard-runs/RUN/pod.json        how the pod is started; `keeper.json` tells whether it runs
    .podguard-runs/RUN/door/agent      the agent's socket
    .podguard-runs/RUN/volume/         what a rented pod has on its volume, such as the job's folder
    .podguard-runs/RUN/own/            the job's Python and packages
    .podguard-runs/POD.log             what the pod, or Slurm about it, has printed
"""
