# In the checkout's root:
#
#     docker build --file deploy/Dockerfile --tag spillover:cuda .
#     docker build --file deploy/Dockerfile --tag spillover:cpu --build-arg DEVICE=cpu .
#
# This file has not been built.
ARG DEVICE=cuda

FROM python:3.12-slim-bookworm AS base
# Mooncake needs the three libraries and, for RDMA, the providers. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libcurl4 libibverbs1 libnuma1 tini wget \
    && rm -rf /var/lib/apt/lists/*
# No virtual environment: KubeRay starts Ray in a login shell, which resets PATH.
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
COPY constraints.txt /opt/constraints.txt

# Torch has a layer of its own, which a change to Spillover leaves cached.
FROM base AS cpu
RUN pip install --constraint /opt/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch

# Torch's wheels bring CUDA's libraries, and the container runtime brings the driver. Triton builds its launchers in C.
FROM base AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint /opt/constraints.txt torch
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM ${DEVICE}
# The store moves host memory only, so Mooncake's build without CUDA serves both images.
RUN --mount=type=bind,target=/src,readwrite \
    pip install --constraint /opt/constraints.txt "/src[mooncake-cpu,valkey,s3]"

RUN useradd --create-home --uid 1000 spillover
USER 1000
WORKDIR /home/spillover
# Without that file, a starting Ray head asks the clouds' metadata addresses where it is.
RUN mkdir .cache && echo '{}' >ray_bootstrap_config.yaml
ENV HOME=/home/spillover RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0/

EXPOSE 30000
ENTRYPOINT ["tini", "--", "spillover"]
CMD ["--help"]
