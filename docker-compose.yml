# docker compose up                        serve the default model at http://127.0.0.1:8000
# MODEL=owner/name docker compose up       another one
# MODEL_DIR=~/models MODEL=name ...        a folder or GGUF file in ~/models
# docker compose up --scale decode=3       more workers; BATON_WORKERS_PER_HOST=4 divides the memory among them
# docker compose -f docker-compose.yml -f docker-compose.rag.yml up   with an embedder and a reranker
# docker compose --profile monitoring up   with Prometheus, and a dashboard at http://127.0.0.1:3000
name: baton

x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}

x-build: &build
  context: .
  target: baton
  args: [PIP_INDEX_URL, TORCH_INDEX]

# A MODEL that is a relative path is looked for in MODEL_DIR. Without that, the folder is an empty volume.
x-models: &models ${MODEL_DIR:-models}:/models:ro

x-service: &service
  image: ${COMPOSE_PROJECT_NAME}:cpu
  pull_policy: never # `prepare` builds it
  working_dir: /models
  init: true
  restart: unless-stopped
  stop_grace_period: 45s # longer than the gateway's --drain-timeout
  volumes:
    - cache:/cache # models, packed weights, and the workers' claims on cores
    - *models
  # A name without a value passes through from your shell or .env file, if it is set there.
  environment:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    HF_TOKEN:
    # The gateway binds every address of its container, so it checks Host only if it is given its name.
    # With a key, any name will do.
    BATON_ALLOWED_HOSTS: gateway,${BATON_ALLOWED_HOSTS:-${BATON_API_KEY:+*}}
    BATON_ALLOW_RUNTIME_UPDATES:
    BATON_ALLOWED_MEDIA_DOMAINS:
    BATON_ALLOWED_ORIGINS:
    BATON_API_KEY:
    BATON_BACKEND:
    BATON_BLOCK_SIZE:
    BATON_CHAT_TEMPLATE:
    BATON_CONVERT:
    BATON_CPU_ISA:
    BATON_DEFAULT_CHAT_TEMPLATE_KWARGS:
    BATON_DRAIN_TIMEOUT:
    BATON_DTYPE:
    BATON_ENABLE_AUTO_TOOL_CHOICE:
    BATON_ENABLE_LORA:
    BATON_ENABLE_LORA_EMBEDDINGS:
    BATON_ENABLE_LORA_EXPERTS:
    BATON_ENABLE_LORA_NORMS:
    BATON_ENABLE_PREFIX_CACHING:
    BATON_ENFORCE_EAGER:
    BATON_GPU_MEMORY_UTILIZATION:
    BATON_HF_OVERRIDES:
    BATON_KV_CACHE_DTYPE:
    BATON_KV_CACHE_MEMORY:
    BATON_KV_DISK_CACHE: # /cache/kv keeps it on the volume
    BATON_KV_DISK_SIZE:
    BATON_LANGUAGE_MODEL_ONLY:
    BATON_LIMIT_MM_PER_PROMPT:
    BATON_LOCAL_PREFILL_TOKENS:
    BATON_LOG_FORMAT:
    BATON_LOG_LEVEL:
    BATON_LOGPROBS_MODE:
    BATON_LORA_MODULES:
    BATON_MAX_BODY_SIZE:
    BATON_MAX_CONCURRENT_CHOICES:
    BATON_MAX_CPU_LORAS:
    BATON_MAX_LOGPROBS:
    BATON_MAX_LORA_RANK:
    BATON_MAX_LORA_TRAINED_TOKENS:
    BATON_MAX_LORAS:
    BATON_MAX_MODEL_LEN:
    BATON_MAX_NUM_BATCHED_TOKENS:
    BATON_MAX_NUM_SEQS:
    BATON_METRICS_KEY:
    BATON_MM_PROCESSOR_KWARGS:
    BATON_ON_MISMATCH:
    BATON_OTLP_TRACES_ENDPOINT:
    BATON_POOLER_CONFIG:
    BATON_QUANTIZATION:
    BATON_REASONING_PARSER:
    BATON_REQUIRE_FINGERPRINT:
    BATON_RETURN_SAMPLING_MASK:
    BATON_REVISION:
    BATON_ROPE_POLICY:
    BATON_RUNNER:
    BATON_SERVED_MODEL_NAME:
    BATON_SPECULATION:
    BATON_SPECULATIVE_CONFIG:
    BATON_SPECULATIVE_MODEL:
    BATON_SPLIT_SPECIAL_TOKENS:
    BATON_TENSOR_PARALLEL_SIZE:
    BATON_THREADS:
    BATON_TOOL_CALL_PARSER:
    BATON_TRANSPORT_SECRET:
    BATON_WORKER_WAIT:
    BATON_WORKERS_PER_HOST: # with --scale, how many prefill and decode workers there are together

x-health: &health
  interval: 10s
  timeout: 10s
  start_period: 30m # the first start downloads the model

x-prepared: &prepared
  prepare: {condition: service_completed_successfully}

services:
  # Downloads and checks the model. If it is wrong, `up` stops here with the reason.
  prepare:
    <<: *service
    build: *build
    pull_policy: build # or `up` after `git pull` would run the old image
    entrypoint: [python, -P, -m, baton.download.prepare]
    command: [*model]
    restart: "no"

  gateway:
    <<: *service
    command: [gateway, *model, --host=0.0.0.0, "--prefill=tcp://prefill:5601", "--decode=tcp://decode:5602"]
    ports:
      - ${BATON_HOST:-127.0.0.1}:${BATON_PORT:-8000}:8000
    depends_on: [prefill, decode] # so that it stops first, and its last requests still have workers
    healthcheck:
      <<: *health
      test: [CMD, python, -P, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

  # No worker port is published, so the workers may do without a transport secret.
  prefill:
    <<: *service
    command: [prefill, *model, "--listen=tcp://0.0.0.0:5601", --insecure-transport]
    depends_on: *prepared
    healthcheck:
      <<: *health
      test: [CMD, baton, ping, "tcp://127.0.0.1:5601"]

  decode:
    <<: *service
    command: [decode, *model, "--listen=tcp://0.0.0.0:5602", --insecure-transport]
    depends_on: *prepared
    healthcheck:
      <<: *health
      test: [CMD, baton, ping, "tcp://127.0.0.1:5602"]

  # docker compose run --rm guidellm
  # It depends on no service, or Compose would recreate the fleet with the settings of that command.
  guidellm:
    profiles: [guidellm]
    build: {<<: *build, target: guidellm}
    pull_policy: build
    working_dir: /models # for the tokenizer
    volumes:
      - cache:/cache
      - *models
    environment:
      HF_ENDPOINT:
      HF_HUB_OFFLINE:
      HF_TOKEN:
      GUIDELLM__SPEC__BACKEND__API_KEY: ${GUIDELLM_API_KEY:-${BATON_API_KEY:-}}
      GUIDELLM__DEFAULT_RESULTS_DIR: /cache # docker compose cp gateway:/cache/benchmarks.json .
    command:
      - run
      - --backend=kind=openai_http,target=http://gateway:8000
      - --profile=kind=concurrent,streams=16
      - --data=kind=synthetic_text,prompt_tokens=256,output_tokens=128
      - --constraint=kind=max_requests,count=100

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
    configs:
      - {source: api_key, target: /run/secrets/api_key}

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    environment: # anyone on this host may look, and nobody can log in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
    volumes:
      - ./deploy/monitoring/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/monitoring/grafana/dashboards:/etc/grafana/dashboards:ro

configs:
  api_key: # a secret would do, but Compose refuses one whose variable is unset
    content: "${PROMETHEUS_API_KEY:-${BATON_METRICS_KEY:-${BATON_API_KEY:-}}}\n"

volumes:
  cache:
  models:
