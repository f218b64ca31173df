# An embedder, a reranker and a chat model for two teams, on one port. docs/teams.md explains it.
# `peft-serve key NAME` makes each key and its hash. No key has the hashes below.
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
      models:
        chat:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          adapters: {sales-reply: "demo:reply", support-ticket: "demo:ticket"}
          text_as_chat: true
        embed:
          model: sentence-transformers/all-MiniLM-L6-v2
        rerank:
          model: cross-encoder/ms-marco-MiniLM-L6-v2
          autoscaling: {min_replicas: 0}
      usage_log: ~/peft-serve-usage
      keys:
        ops:
          sha256: "0000000000000000000000000000000000000000000000000000000000000001"
          admin: true
        sales:
          sha256: "0000000000000000000000000000000000000000000000000000000000000002"
          models: ["chat:sales-*", embed]
          tokens_per_minute: 100000
        support:
          sha256: "0000000000000000000000000000000000000000000000000000000000000003"
          models: [chat, "chat:support-*", embed, rerank]
