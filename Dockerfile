# One image for the gateway and both workers: for CPUs, or for NVIDIA GPUs with a TORCH_INDEX that is empty
# (the usual CUDA build) or names another, such as https://download.pytorch.org/whl/cu126.
#
# pip reaches an index only in stages that are thrown away, so a password in its URL stays out of the image.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

FROM python:3.11-slim-trixie AS dependencies
ARG TORCH_INDEX
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt
WORKDIR /src
COPY constraints.txt .
RUN python -m venv /opt/baton
# The CPU build of torch saves gigabytes. If no index has it, the next step installs the usual one, as make does.
RUN case "$TORCH_INDEX" in \
    */cpu) /opt/baton/bin/pip install --no-deps --retries 1 --index-url "$TORCH_INDEX" torch \
        || /opt/baton/bin/pip install --no-deps "$(grep ^torch== constraints.txt)+cpu" \
        || echo "Found no CPU build of torch, so the usual one follows." ;; \
    ?*) /opt/baton/bin/pip install --no-deps --index-url "$TORCH_INDEX" torch ;; \
    esac
COPY pyproject.toml .
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | /opt/baton/bin/pip install --requirement /dev/stdin
RUN [ "${TORCH_INDEX##*/}" != cpu ] || /opt/baton/bin/pip uninstall --yes triton

FROM python:3.11-slim-trixie AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
ARG PIP_INDEX_URL
WORKDIR /src
COPY constraints.txt .
# An isolated build would not heed the constraints.
RUN pip install --no-cache-dir --constraint constraints.txt scikit-build-core nanobind cmake ninja
# The kernels are compiled in a layer of their own, so that a change to the Python finds them built.
COPY pyproject.toml ./
COPY config/baton_config/version.py config/baton_config/
COPY kernels/csrc kernels/csrc
RUN touch README.md && pip wheel --no-build-isolation --no-deps --wheel-dir /tmp \
    --config-settings wheel.packages=config/baton_config .
COPY . /checkout
# The kernels' sources keep their dates, and the `baton` script names the interpreter of the final image.
RUN rm README.md && cp --recursive --update=none /checkout/. . \
    && pip wheel --no-build-isolation --no-deps --wheel-dir /wheels . \
    && python -m venv --without-pip /opt/baton \
    && pip --python /opt/baton/bin/python install --no-deps --prefix /installed /wheels/*.whl

FROM python:3.11-slim-trixie AS runtime
RUN useradd --uid 10001 --create-home baton && install --directory --owner baton /cache
COPY --from=dependencies /opt/baton /opt/baton
# Triton compiles its launchers when it runs.
RUN [ ! -d /opt/baton/lib/python3.11/site-packages/triton ] \
    || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
ENV PATH=/opt/baton/bin:$PATH HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache
USER 10001
WORKDIR /home/baton

FROM runtime AS baton
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["serve", "--host", "0.0.0.0"]
COPY --from=build /installed /opt/baton

# The load generator of Compose's `guidellm` profile.
FROM dependencies AS guidellm-packages
ARG PIP_INDEX_URL
RUN /opt/baton/bin/pip install --prefix /installed guidellm

FROM runtime AS guidellm
COPY --from=guidellm-packages /installed /opt/baton
ENTRYPOINT ["guidellm"]
CMD ["--help"]

# A plain `docker build` takes the last stage.
FROM baton
