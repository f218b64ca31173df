# Start with `serve run serve_config.yaml`. docs/settings.md lists every key under `args`.
http_options:
  host: 127.0.0.1
  port: 8000

logging_config:
  enable_access_log: false # the ingress logs each request itself

controller_options: # by default Serve wakes ten times a second, which slows a model on a CPU
  runtime_env:
    env_vars:
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "120" # on a busy machine, 5 kills a starting proxy
      # These two keep Serve's routine lines off the terminal.
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serve_app.serving.quiet.quieten
      PYTHONWARNINGS: ignore:This API is deprecated
      # Without this, Ray's proxy buffers a body of any size, and fails on an odd x-request-id.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.serving.request_ids.proxy_middlewares

applications:
  - name: llm
    route_prefix: /
    import_path: serve_app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct # or the folder that your training saved
      adapters: # chosen per request by name; these two ship with the package
        ticket: demo:ticket
        reply: demo:reply
      text_as_chat: true # an instruct model expects its chat template around the text
      num_gpus: auto # per Model replica: 1 if the cluster has a GPU, else 0
      batching: # @serve.batch, in the Ingress
        max_batch_size: 16
        wait_s: 0.01
      autoscaling:
        min_replicas: 1
        max_replicas: null # as many as the cluster holds now, up to 4
        target_ongoing_requests: 16 # rows per replica
