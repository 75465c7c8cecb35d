# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
#
# Gives the workers an NVIDIA GPU and a CUDA build of torch. They share the card, so each takes under half of it.
# The usual build needs driver 580 or newer. For an older one, choose another CUDA: TORCH_CUDA=cu126.
x-gpu: &gpu
  image: &image ${COMPOSE_PROJECT_NAME}:gpu-${TORCH_CUDA:-default}
  environment:
    BATON_GPU_MEMORY_UTILIZATION: ${BATON_GPU_MEMORY_UTILIZATION:-0.45}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  prepare:
    <<: *gpu
    build:
      args:
        TORCH_INDEX: ${TORCH_CUDA:+https://download.pytorch.org/whl/${TORCH_CUDA}}
  gateway: {image: *image}
  prefill: *gpu
  decode: *gpu
