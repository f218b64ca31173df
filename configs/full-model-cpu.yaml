# A local full model on the CPU.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {enable_access_log: false}

controller_options: # by default Serve wakes ten times a second, which slows a model on a CPU
  runtime_env:
    env_vars:
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "120"
      # Without this, Ray's proxy buffers a body of any size, and fails on an odd x-request-id.
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serve_app.serving.quiet.quieten
      PYTHONWARNINGS: ignore:This API is deprecated
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.serving.request_ids.proxy_middlewares

applications:
  - name: llm
    route_prefix: /
    import_path: serve_app:build
    args:
      model: ./model
      dtype: float32
      num_gpus: 0
      max_input_tokens: 512
      generation:
        max_new_tokens: 1024
        do_sample: true
        temperature: 0.7
        top_p: 0.7
        top_k: 50
        return_full_text: true
