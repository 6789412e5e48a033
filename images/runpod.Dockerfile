# RunPod's PyTorch image with the gate in front of its start script.
#
#   make pyz && docker build -f images/runpod.Dockerfile -t my-image dist
ARG BASE=runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404
FROM ${BASE}

COPY podguard-entrypoint.pyz /usr/local/bin/podguard-entrypoint

# Fails the build if the image could not run on these GPUs. The builder needs no GPU.
ARG GPUS="A40,RTX 5090"
RUN podguard-entrypoint --expect-gpu "${GPUS}"

# On RunPod and Vast.ai the command runs once, and then the pod is stopped. For a server, which is
# to be started again, add: ENV PODGUARD_ON_EXIT=exit

# Setting ENTRYPOINT clears the inherited CMD, so it is named again.
ENTRYPOINT ["podguard-entrypoint", "--"]
CMD ["/start.sh"]
