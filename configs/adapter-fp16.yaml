# A local adapter whose own config names its base, in float16.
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
      model: ./adapter
      dtype: float16
      trust_remote_code: true
      num_gpus: auto
      require_gpu: true # false lets it run on a CPU
      generation:
        max_new_tokens: 512
        do_sample: true
        temperature: 0.7
        top_p: 0.9
        top_k: 50
