# A 70B base in 16 bits, with each layer split over four cards of 80 GB.
# The base is gated: set HF_TOKEN.
http_options: {host: 127.0.0.1, port: 8000}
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
      model: meta-llama/Llama-3.3-70B-Instruct
      adapter_dir: /models/adapters
      num_gpus: 4 # all on one node; `tensor_parallel_size` follows it
      require_gpu: true
      max_total_tokens: 32768
      autoscaling: {min_replicas: 1, max_replicas: 2}
