# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t pixserve:cpu .
#   docker build -f docker/Dockerfile --target gpu -t pixserve:gpu .
ARG PYTHON_IMAGE=python:3.12-slim
# SageMaker needs root.
ARG RUN_AS=10001

FROM ${PYTHON_IMAGE} AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM ${PYTHON_IMAGE} AS base
RUN useradd --uid 10001 --home-dir /data --create-home pixserve
# Only /data and /tmp are written, so the root file system can be read-only.
ENV HOME=/data PIXSERVE_CACHE=/data/cache XDG_STATE_HOME=/data/state
WORKDIR /data
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
ENTRYPOINT ["python", "-m", "pixserve.container"]
CMD ["serve"]

FROM base AS cpu
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=otel,postgres,video
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "$TORCH"
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRAS]"
ARG RUN_AS
USER $RUN_AS

# PyPI's torch brings CUDA 13 with it, which needs NVIDIA's driver 580 or later on the host.
FROM base AS gpu
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX
ARG EXTRAS=otel,postgres,video
# Triton builds its launcher with a C compiler. The image has Python's headers already.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} "$TORCH"
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRAS]" nvidia-ml-py
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
# GKE mounts the driver here, and sets no path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ARG RUN_AS
USER $RUN_AS
