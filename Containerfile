# All that a run needs: the driver, PyTorch with its CUDA libraries, and the RL environments.
#
#   podman build --tag trainmark .
#   podman run --rm --device nvidia.com/gpu=all --shm-size=8g --volume "$PWD:/runs" trainmark trainmark run
#
# For ROCm, XPU or a vendor's build, pass --build-arg BASE=IMAGE with an image that has that PyTorch.
ARG BASE=python:3.12-slim
FROM ${BASE}

COPY pyproject.toml README.md LICENSE /tmp/trainmark/
COPY src /tmp/trainmark/src
RUN python3 -m pip install --no-cache-dir /tmp/trainmark && rm -r /tmp/trainmark

WORKDIR /runs
# No entry point, so that the image also serves as a stack for a driver outside it.
CMD ["trainmark", "--help"]
