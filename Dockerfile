# For GPU nodes, build with --build-arg EXTRAS=hf,cuda13 (or cuda12). The CUDA libraries come as
# wheels, and the container runtime brings the driver.
FROM python:3.12-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=hf
COPY . /src
RUN python -m venv /opt/tensorway \
    && /opt/tensorway/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

FROM python:3.12-slim
# NCCL loads these for InfiniBand and RoCE, and silently uses TCP without them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/tensorway /opt/tensorway
RUN groupadd --gid 10001 tensorway \
    && useradd --uid 10001 --gid 10001 --create-home tensorway \
    && install -d -o tensorway -g tensorway /data /run/tensorway /var/cache/huggingface
ENV PATH=/opt/tensorway/bin:$PATH \
    HF_HOME=/var/cache/huggingface \
    TENSORWAY_AGENT=/run/tensorway/agent.sock
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["tensorway"]
CMD ["--help"]
