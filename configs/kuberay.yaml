# A KubeRay RayService. Build the Dockerfile, push the image, and put its name below.
# It needs a claim `models` that every pod can mount, and a secret `peft-serve` with the keys
# PEFT_SERVE_API_KEY and HF_TOKEN.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: peft-serve
spec:
  rayClusterDeletionDelaySeconds: 660 # an upgrade must let answers drain for limits.deadline_s
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000, request_timeout_s: 630}
    logging_config: {enable_access_log: false}
    applications:
      - name: llm
        route_prefix: /
        import_path: serve_app:build
        args:
          model: mistralai/Mistral-7B-Instruct-v0.3
          adapter_dir: /models/adapters
          num_gpus: 1
          require_gpu: true
          num_cpus: 2
          ingress_replicas: 2
          autoscaling: {min_replicas: 1, max_replicas: 8, target_ongoing_requests: 32}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # Ray starts only with a token, which KubeRay then hands out
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          terminationGracePeriodSeconds: 660 # an evicted pod must finish its answers too
          containers:
            - name: ray-head
              image: peft-serve:latest
              env: &variables
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "630"}
                # Without this, Ray's proxy buffers a body of any size.
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: serve_app.serving.request_ids.proxy_middlewares
              envFrom: &secrets
                - secretRef: {name: peft-serve}
              volumeMounts: &mounts
                - {name: models, mountPath: /models, readOnly: true}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: models}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 660
            containers:
              - name: ray-worker
                image: peft-serve:latest
                env: *variables
                envFrom: *secrets
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
            volumes: *volumes
