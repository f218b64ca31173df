# One checkpoint of a Trainer's output folder.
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
      model: ./trainer-output
      checkpoint: checkpoint-36571 # leave this out for the newest
      dtype: bfloat16
      trust_remote_code: true
      num_gpus: auto
      require_gpu: true # false lets it run on a CPU
      max_input_tokens: 2048
      generation:
        max_new_tokens: 1000
        do_sample: true
        temperature: 0.1
        top_p: 0.9
        top_k: 50
