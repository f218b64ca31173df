# PyPI's torch brings its own CUDA libraries, so the host needs only NVIDIA's container toolkit
# and driver: 580 or later, for CUDA 13.
FROM python:3.11-slim

# Triton compiles a small launcher with gcc. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY serve_app /src/serve_app
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

RUN useradd --create-home serve
USER serve
WORKDIR /home/serve
# GKE mounts the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
# It starts only with a key: `docker run -e PEFT_SERVE_API_KEY=...`.
CMD ["peft-serve", "run", "demo:ticket", "--host", "0.0.0.0"]
