# An adapter from the hub, with its own tokenizer. The base is gated: set HF_TOKEN.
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
      model: Danna8/MistralF
      base_model: mistralai/Mistral-7B-Instruct-v0.3
      dtype: float16
      num_gpus: auto
      require_gpu: true # false lets it run on a CPU
      generation:
        max_new_tokens: 50
        do_sample: true
        temperature: 0.7
        top_p: 0.95
        top_k: 50
        return_full_text: true
