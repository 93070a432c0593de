# The tuner on top of vLLM's image. docs/containers.md says how to run it.
ARG BASE=docker.io/vllm/vllm-openai:v0.36.0
FROM ${BASE}

COPY . /opt/autotune/source
# An environment of its own leaves the versions that vLLM pins untouched.
RUN python3 -m venv /opt/autotune \
 && /opt/autotune/bin/pip install --no-cache-dir --quiet /opt/autotune/source

WORKDIR /autotune
VOLUME /autotune/studies
ENTRYPOINT ["/opt/autotune/bin/autotune"]
CMD ["--help"]
