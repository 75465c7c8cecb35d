# docker compose -f docker-compose.yml -f docker-compose.rag.yml up
#
# Adds an embedder and a reranker to the same port. EMBEDDER and RERANKER name other models, and EMBEDDER_FLAGS and
# RERANKER_FLAGS give their workers flags, such as --quantization=int8. A model's BATON_* variables are for MODEL alone.
x-chat-model: &chat-model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
x-embedder: &embedder ${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}
x-reranker: &reranker ${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2}

x-encoder: &encoder
  image: ${COMPOSE_PROJECT_NAME}:${ENCODER_TAG:-cpu} # beside docker-compose.gpu.yml, ENCODER_TAG=gpu-default
  pull_policy: never # `prepare` builds it
  working_dir: /models
  init: true
  restart: unless-stopped
  stop_grace_period: 45s
  volumes:
    - cache:/cache
    - ${MODEL_DIR:-models}:/models:ro
  environment:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    HF_TOKEN:
    BATON_CPU_ISA:
    BATON_LOG_FORMAT:
    BATON_LOG_LEVEL:
    BATON_THREADS:
    BATON_TRANSPORT_SECRET:
  depends_on:
    prepare: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, baton, ping, "tcp://127.0.0.1:5601"]
    interval: 10s
    timeout: 10s
    start_period: 30m

services:
  prepare:
    command: [*chat-model, *embedder, *reranker]

  gateway:
    command:
      [gateway, *chat-model, *embedder, *reranker, --host=0.0.0.0,
       "--prefill=tcp://prefill:5601", "--decode=tcp://decode:5602",
       --for, *embedder, "--prefill=tcp://embedder:5601",
       --for, *reranker, "--prefill=tcp://reranker:5601"]
    depends_on: [embedder, reranker]

  embedder:
    <<: *encoder
    command: >-
      prefill '${EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}' --listen=tcp://0.0.0.0:5601 --insecure-transport
      ${EMBEDDER_FLAGS:-}

  reranker:
    <<: *encoder
    command: >-
      prefill '${RERANKER:-cross-encoder/ms-marco-MiniLM-L6-v2}' --listen=tcp://0.0.0.0:5601 --insecure-transport
      ${RERANKER_FLAGS:-}
