# A SageMaker container of your own. From the repository's root:
#   docker build -f docker/Dockerfile -t pixserve .
# For a smaller, CPU-only image: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
FROM python:3.12-slim AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl nvidia-ml-py
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
ENTRYPOINT ["python", "-m", "pixserve.container"]
CMD ["serve"]
