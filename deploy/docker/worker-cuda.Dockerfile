# From the repository's root: docker build -f deploy/docker/worker-cuda.Dockerfile -t trunkline-worker-cuda:0.1.0 .
# No CUDA base image is needed: the libraries and compiler come as wheels, and the container runtime mounts the driver.
FROM python:3.11-slim-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/trunkline/bin:$PATH
WORKDIR /source
RUN python -m venv /opt/trunkline
COPY constraints.txt ./
RUN pip install -c constraints.txt torch
COPY . .
RUN pip install -c constraints.txt '.[cuda,oneshot]' && pip uninstall --yes onnxruntime && pip install onnxruntime-gpu

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home trunkline \
    && install -d -o trunkline -g trunkline /models /cache
COPY --from=build /opt/trunkline /opt/trunkline
ENV PATH=/opt/trunkline/bin:$PATH HF_HOME=/models/huggingface TRUNKLINE_CACHE_DIR=/cache
# The utility capability provides NVML, for the GPU metrics.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the container to add it to the library path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
# Otherwise torch compiles some of its operations with Triton, which needs a C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
USER 10001:10001
EXPOSE 50061 8100
ENTRYPOINT ["trunkline"]
CMD ["worker", "--help"]
