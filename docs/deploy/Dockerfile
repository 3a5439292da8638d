# Build it from the repository's root:  docker build -f docs/deploy/Dockerfile -t baton .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN pip install --no-cache-dir uv && python -m venv /opt/baton
# PyTorch's default build would bring gigabytes of CUDA.
ARG TORCH_BACKEND=cpu
RUN uv pip install --no-cache --compile-bytecode --python /opt/baton \
    --torch-backend "${TORCH_BACKEND}" 'torch>=2.11'
WORKDIR /source
COPY . .
RUN uv pip install --no-cache --compile-bytecode --python /opt/baton .
# A failed build of the kernels is only a warning, but an image without them would be slow.
RUN ls /opt/baton/lib/python*/site-packages/baton/shared/ops/native/_portable*.so

FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends libstdc++6 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home baton \
    && install -d -o baton /cache
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:${PATH} HF_HOME=/cache/hub BATON_CACHE_DIR=/cache/packed
USER 10001
EXPOSE 8000
# tini passes signals on, and reaps the orphans of a worker that has died.
ENTRYPOINT ["tini", "--", "baton"]
CMD ["up", "--host", "0.0.0.0"]
