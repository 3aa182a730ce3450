# From the repository's root:
#   docker build --file k8s/Dockerfile --tag REGISTRY/slimgate:VERSION .
#   docker build --file k8s/Dockerfile --target serving --tag REGISTRY/slimgate-serving:VERSION .
ARG PYTHON=python:3.11.13-slim-bookworm

FROM ${PYTHON} AS base
RUN groupadd --gid 10001 slimgate && useradd --uid 10001 --gid 10001 --create-home slimgate
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
WORKDIR /home/slimgate
COPY constraints.txt /opt/slimgate/


FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source


# This one answers for registered versions. Of slimgate's libraries it has only those of `serve`, and no PyTorch.
FROM base AS serving
# For versions that were made for CUDA, give 'onnxruntime-gpu[cuda,cudnn]'.
ARG RUNTIME="onnxruntime openvino"
RUN set -f && pip install --no-cache-dir --only-binary :all: --constraint /opt/slimgate/constraints.txt \
    av fastapi filelock jinja2 mlflow-skinny onnx onnx-ir pandas pillow prometheus-client psutil python-multipart \
    sqlalchemy tokenizers tqdm uvicorn ${RUNTIME}
COPY --from=wheel /wheel /opt/slimgate/
RUN pip install --no-cache-dir --no-deps /opt/slimgate/*.whl
USER 10001:10001
CMD ["slimgate", "serve", "--help"]


# This one runs the pipeline. Its libraries come first, so that a change of slimgate alone makes only a small layer.
FROM base AS pipeline
COPY pyproject.toml /opt/slimgate/
# PyTorch's wheels bring CUDA and cuDNN, and ONNX Runtime uses those. The node gives only the driver.
# Nothing is compiled. Kubeflow publishes its client only as source, which is plain Python.
RUN cd /opt/slimgate && python -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [project['optional-dependencies'][x] for x in ('cluster', 'kubeflow', 'lora', 'openvino', 'transformers')]; \
print(*(x for x in sum(extras, project['dependencies']) if not x.startswith('slimgate[')), sep='\n')" >requirements.txt \
    && pip install --no-cache-dir --only-binary :all: --no-binary kfp-server-api --use-pep517 \
        --constraint constraints.txt --requirement requirements.txt
COPY --from=wheel /wheel /opt/slimgate/
RUN pip install --no-cache-dir --no-deps /opt/slimgate/*.whl
USER 10001:10001
# Modules of your own that a recipe names go into /home/slimgate, in an image built on this one.
CMD ["slimgate", "doctor"]
