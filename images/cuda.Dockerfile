# A plain CUDA image with PyTorch and the gate.
#
#   make pyz && docker build -f images/cuda.Dockerfile -t my-image dist
ARG BASE=nvidia/cuda:13.0.0-base-ubuntu24.04
FROM ${BASE}

# Both steps do nothing on a base that already has Python and torch. torch compiles some operators
# with Triton while a job runs, and that takes a C compiler and Python's headers.
RUN command -v python3 || { apt-get update \
    && apt-get install -y --no-install-recommends python3 python3-pip python3-dev gcc libc6-dev ca-certificates \
    && rm -rf /var/lib/apt/lists/*; }
ARG TORCH=torch==2.14.1
RUN python3 -c 'import importlib.util as u; raise SystemExit(not u.find_spec("torch"))' \
    || python3 -m pip install --no-cache-dir --break-system-packages "${TORCH}"

COPY podguard-entrypoint.pyz /usr/local/bin/podguard-entrypoint

# Fails the build if the image could not run on these GPUs. The builder needs no GPU.
ARG GPUS="A40,RTX 5090"
RUN podguard-entrypoint --expect-gpu "${GPUS}"

# On RunPod and Vast.ai the command runs once, and then the pod is stopped. For a server, which is
# to be started again, add: ENV PODGUARD_ON_EXIT=exit

ENTRYPOINT ["podguard-entrypoint", "--"]
CMD ["/bin/bash"]
