# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
#
# Gives the workers an NVIDIA GPU and a CUDA build of torch. They share the card, so each takes under half of it.
# The usual build needs driver 580 or newer. For an older one, choose another CUDA: TORCH_CUDA=cu126.
x-gpu: &gpu
  environment:
    BATON_GPU_MEMORY_UTILIZATION: ${BATON_GPU_MEMORY_UTILIZATION:-0.45}
  build:
    context: .
    args:
      TORCH_INDEX: ${TORCH_CUDA:+https://download.pytorch.org/whl/${TORCH_CUDA}}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

# Names of their own, or Compose would take the images that it has built for the CPU.
services:
  prepare: {<<: *gpu, image: "baton-prepare-gpu:${TORCH_CUDA:-default}"}
  prefill: {<<: *gpu, image: "baton-prefill-gpu:${TORCH_CUDA:-default}"}
  decode: {<<: *gpu, image: "baton-decode-gpu:${TORCH_CUDA:-default}"}
