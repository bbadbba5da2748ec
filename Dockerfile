# docker build --target gateway -t tokenwire:0.1.0 .
# docker build --target engine -t tokenwire-engine:0.1.0 .
ARG PYTHON_IMAGE=python:3.13-slim
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${VLLM_IMAGE} AS engine
COPY . /src
RUN python3 -m pip install --no-cache-dir '/src[vllm]' && rm -r /src
ENV TOKENWIRE_HOST=0.0.0.0
EXPOSE 8080
# Named outright, so that a broken driver is an error and not a fall back to the CPU.
ENTRYPOINT ["tokenwire", "serve", "--engine", "vllm"]

FROM ${PYTHON_IMAGE} AS build
# "[encoders]" adds the packages for DeepSeek and Mistral models that ship no chat template.
ARG EXTRAS=""
COPY . /src
RUN python3 -m venv /opt/tokenwire \
    && /opt/tokenwire/bin/pip install --no-cache-dir --no-compile -c /src/constraints.txt "/src${EXTRAS}" \
    && /opt/tokenwire/bin/pip uninstall --yes pip setuptools \
    # Networks need torch, so nothing here can import them.
    && find /opt/tokenwire/lib/*/site-packages/transformers/models -mindepth 2 \
        \( -name 'modeling_*.py' -o -name 'modular_*.py' \) ! -path '*/auto/*' -delete \
    # The root is read-only when it runs, so compile now.
    && /opt/tokenwire/bin/python -m compileall -q -x '/image_processing_|/tests/' /opt/tokenwire

FROM ${PYTHON_IMAGE} AS gateway
COPY --from=build /opt/tokenwire /opt/tokenwire
# Only /tmp is written to: the tokenizer is downloaded there.
ENV PATH=/opt/tokenwire/bin:$PATH HOME=/tmp HF_HOME=/tmp/huggingface TOKENWIRE_HOST=0.0.0.0
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["tokenwire", "serve"]
