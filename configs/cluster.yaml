# A cluster with several GPUs. docs/operations.md has the steps.
# Export PEFT_SERVE_API_KEY before `ray start`, and mount /models, on every node.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  request_timeout_s: 630 # just past limits.deadline_s

logging_config: {enable_access_log: false}
controller_options: # without this, Ray's proxy buffers a body of any size
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.serving.request_ids.proxy_middlewares

applications:
  - name: llm
    route_prefix: /
    import_path: serve_app:build
    args:
      model: mistralai/Mistral-7B-Instruct-v0.3
      adapter_dir: /models/adapters
      num_gpus: 1 # not `auto`: GPU nodes that are scaled to zero cannot be seen
      require_gpu: true
      num_cpus: 2
      ingress_replicas: 2
      autoscaling:
        min_replicas: 1
        max_replicas: 8
        target_ongoing_requests: 32
      limits:
        max_pending_rows: 1024
