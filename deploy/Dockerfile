# From the repository's root: docker build -f deploy/Dockerfile -t longthink .
# The CUDA toolkit is here since DeepSpeed and vLLM compile kernels when they first run. Match it to torch's CUDA.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap build-essential ca-certificates python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# vLLM and Prefect need different versions of FastAPI. `--build-arg VLLM=` leaves vLLM out.
ARG VLLM=0.35.0
RUN if [ -n "$VLLM" ]; then \
        python3 -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir "vllm==$VLLM"; \
    fi
ENV LONGTHINK_VLLM_PYTHON=${VLLM:+/opt/vllm/bin/python}

# psycopg2 lets the same image serve MLflow on Postgres.
COPY . /src
RUN python3 -m venv /opt/longthink \
    && /opt/longthink/bin/pip install --no-cache-dir "/src[deepspeed,s3]" psycopg2-binary

RUN useradd --create-home longthink \
    && install -d -o longthink /workspace /mlflow
USER longthink
WORKDIR /workspace
ENV PATH=/opt/longthink/bin:$PATH \
    LONGTHINK_HOME=/workspace \
    HF_HOME=/workspace/huggingface \
    DO_NOT_TRACK=true \
    MLFLOW_DISABLE_TELEMETRY=true \
    PREFECT_SERVER_ANALYTICS_ENABLED=false

# No entry point, so that Prefect's Kubernetes worker can give its own command.
CMD ["longthink", "worker", "--pool", "gpu"]
