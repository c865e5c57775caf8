# Leaves the stack's model in the volume at /models, unless it is there already.
ARG BASE=python:3.11.14-slim-bookworm
FROM ${BASE}
COPY requirements/model.txt scripts/smollm2_to_gguf.py /src/
RUN python3 -m venv /opt/model \
    && /opt/model/bin/pip install --no-cache-dir --no-deps -r /src/model.txt \
    && install -d -o 10001 -g 10001 /models
ENV HF_HOME=/tmp/huggingface
USER 10001:10001
WORKDIR /models
CMD ["sh", "-c", "test -f smol.gguf || { /opt/model/bin/python /src/smollm2_to_gguf.py smol.part && mv smol.part smol.gguf; }"]
