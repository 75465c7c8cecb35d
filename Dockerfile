# One image for the gateway and both workers: for CPUs, or for NVIDIA GPUs with a TORCH_INDEX that is empty
# (the usual CUDA build) or names another, such as https://download.pytorch.org/whl/cu126.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

FROM python:3.11-slim-trixie AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
ARG TORCH_INDEX
WORKDIR /src
COPY constraints.txt .
RUN python -m venv /opt/baton
# torch first, in a layer of its own. The CPU build saves gigabytes.
RUN /opt/baton/bin/pip install --no-cache-dir --no-deps --constraint constraints.txt \
    ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch
# An isolated build would not heed the constraints. These tools stay out of the image.
RUN pip install --no-cache-dir --constraint constraints.txt scikit-build-core nanobind cmake ninja
COPY . .
RUN pip wheel --no-cache-dir --no-build-isolation --no-deps --wheel-dir /wheels .
RUN /opt/baton/bin/pip install --no-cache-dir --constraint constraints.txt /wheels/*.whl
RUN [ "${TORCH_INDEX##*/}" != cpu ] || /opt/baton/bin/pip uninstall --yes triton

FROM python:3.11-slim-trixie AS baton
ARG TORCH_INDEX
# Triton compiles its launchers when it runs.
RUN [ "${TORCH_INDEX##*/}" = cpu ] || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
RUN useradd --uid 10001 --create-home baton && install --directory --owner baton /cache
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache
USER 10001
WORKDIR /home/baton
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["serve", "--host", "0.0.0.0"]

# The load generator of Compose's `guidellm` profile.
FROM baton AS guidellm
USER root
COPY constraints.txt /tmp/constraints.txt
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt guidellm
USER 10001
ENTRYPOINT ["guidellm"]
CMD ["--help"]

# A plain `docker build` takes the last stage.
FROM baton
