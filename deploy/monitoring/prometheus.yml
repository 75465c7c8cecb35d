global:
  scrape_interval: 5s

scrape_configs:
  # Workers serve no HTTP: every gateway reports them.
  - job_name: baton
    dns_sd_configs:
      - names: [gateway]
        type: A
        port: 8000
        refresh_interval: 10s
    # The gateway's --metrics-key or --api-key. The file must exist, and may be empty if there is no key.
    authorization:
      credentials_file: /run/secrets/api_key
