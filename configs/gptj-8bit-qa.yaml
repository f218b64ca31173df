# GPT-J 6B in 8-bit with a local question-answering adapter.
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
      base_model: EleutherAI/gpt-j-6B
      quantization: 8bit
      dtype: float16
      num_gpus: auto
      require_gpu: true # false lets it run on a CPU
      prompt_template: "Question: {inputs}\nAnswer:"
      max_input_tokens: 496 # the question is cut, to leave room for an answer; "Answer:" never is
      reply_format: strings
      generation:
        max_length: 512 # prompt and answer together
        do_sample: true
        temperature: 0.7
        top_k: 50
        return_full_text: true
