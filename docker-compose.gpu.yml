# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
#
# Gives the workers an NVIDIA GPU and a CUDA build of torch. Baton has no GPU back end yet, so they still
# compute on the CPU: today this file makes the image larger and nothing faster.
x-gpu: &gpu
  build:
    context: .
    args:
      TORCH_INDEX: ""
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  prefill: *gpu
  decode: *gpu
