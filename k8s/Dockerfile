# From the repository's root: docker build --file k8s/Dockerfile --tag REGISTRY/slimgate:VERSION .
ARG PYTHON=python:3.11.13-slim-bookworm

FROM ${PYTHON} AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM ${PYTHON}
# PyTorch's wheels bring CUDA and cuDNN, and ONNX Runtime uses those. The node gives only the driver.
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=source=constraints.txt,target=/constraints.txt \
    pip install --no-cache-dir --constraint /constraints.txt "$(ls /wheel/*.whl)[kubeflow,openvino,transformers]"
RUN groupadd --gid 10001 slimgate && useradd --uid 10001 --gid 10001 --create-home slimgate
# With no C compiler here, PyTorch must not build kernels as it goes.
ENV TORCH_DISABLE_NATIVE_JIT=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
USER 10001:10001
# Modules of your own that a recipe names go here, in an image built on this one.
WORKDIR /home/slimgate
CMD ["slimgate", "doctor"]
