# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
#
# Gives the workers an NVIDIA GPU and a CUDA build of torch. They share the card, so each takes under half of it.
x-gpu: &gpu
  environment:
    BATON_GPU_MEMORY_UTILIZATION: ${BATON_GPU_MEMORY_UTILIZATION:-0.45}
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
