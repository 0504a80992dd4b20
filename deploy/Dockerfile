# From the repository's root: docker build -f deploy/Dockerfile --target gateway .
# The targets are gateway, tokenizer, worker-cpu and worker-cuda.

FROM python:3.11.13-bookworm AS build
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY pyproject.toml constraints.txt deploy/install.py ./

FROM build AS wheel
COPY README.md LICENSE ./
COPY scripts/build_kernels.py scripts/
COPY tokenloom tokenloom
COPY gateway gateway
COPY tokenizer_svc tokenizer_svc
COPY model_svc model_svc
# If the kernels do not compile, pip quietly makes a wheel for any platform, slow and not exact.
RUN PIP_CONSTRAINT="$PWD/constraints.txt" python -m pip wheel --no-deps --wheel-dir dist . \
    && ls dist/*-linux_*.whl

# Dependencies come before the wheel, so that a change of code rebuilds only a small layer.
FROM build AS gateway-packages
RUN python install.py gateway /opt/tokenloom
COPY --from=wheel /src/dist dist
RUN python -m pip --python /opt/tokenloom/bin/python install --no-deps dist/*.whl

FROM build AS tokenizer-packages
RUN python install.py tokenizer /opt/tokenloom
COPY --from=wheel /src/dist dist
RUN python -m pip --python /opt/tokenloom/bin/python install --no-deps dist/*.whl

FROM build AS worker-cpu-packages
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN python install.py worker-cpu /opt/tokenloom
COPY --from=wheel /src/dist dist
RUN python -m pip --python /opt/tokenloom/bin/python install --no-deps dist/*.whl

FROM build AS worker-cuda-packages
RUN python install.py worker-cuda /opt/tokenloom
COPY --from=wheel /src/dist dist
RUN python -m pip --python /opt/tokenloom/bin/python install --no-deps dist/*.whl

FROM python:3.11.13-slim-bookworm AS runtime
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home tokenloom \
    && install --directory --owner tokenloom --group tokenloom /models
# The linter takes TOKENLOOM for a token.
# hadolint ignore=DL3064
ENV PATH=/opt/tokenloom/bin:$PATH HF_HOME=/models TOKENLOOM_HOST=0.0.0.0
USER 10001:10001
ENTRYPOINT ["tokenloom"]

FROM runtime AS gateway
COPY --from=gateway-packages /opt/tokenloom /opt/tokenloom
EXPOSE 50051
CMD ["gateway"]

FROM runtime AS tokenizer
COPY --from=tokenizer-packages /opt/tokenloom /opt/tokenloom
EXPOSE 50052
CMD ["tokenizer"]

FROM runtime AS worker-cpu
COPY --from=worker-cpu-packages /opt/tokenloom /opt/tokenloom
CMD ["worker"]

# Torch's wheels hold the CUDA libraries, and the container runtime mounts the driver.
FROM runtime AS worker-cuda
USER 0
# Triton compiles its launcher at run time. Debian drops old versions, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
COPY --from=worker-cuda-packages /opt/tokenloom /opt/tokenloom
# Where Google Kubernetes Engine mounts the driver. Other runtimes use the system's folders.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV TRITON_CACHE_DIR=/models/triton
CMD ["worker", "--device=cuda"]
