# AMD's PyTorch image with the gate.
#
#   make pyz && docker build -f images/rocm.Dockerfile -t my-image dist
ARG BASE=rocm/pytorch:latest
FROM ${BASE}

COPY podguard-entrypoint.pyz /usr/local/bin/podguard-entrypoint

# Fails the build if the image could not run on these GPUs. The builder needs no GPU.
ARG GPUS="MI300X"
RUN podguard-entrypoint --expect-gpu "${GPUS}"

# On RunPod and Vast.ai the command runs once, and then the pod is stopped. For a server, which is
# to be started again, add: ENV PODGUARD_ON_EXIT=exit

ENTRYPOINT ["podguard-entrypoint", "--"]
CMD ["/bin/bash"]
