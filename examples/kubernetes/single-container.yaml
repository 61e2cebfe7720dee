# A whole worker in one container. The image is built from examples/Dockerfile.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
spec:
  replicas: 2
  selector:
    matchLabels: {app: qwen}
  template:
    metadata:
      labels: {app: qwen}
    spec:
      terminationGracePeriodSeconds: 60 # a drain takes up to 30
      containers:
        - name: worker
          image: vllm-shadow
          args: [Qwen/Qwen3-8B, --shadow-engine, --shadow-dir, /tmp/worker]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Out of memory, the kubelet by default kills the whole container, so both engines.
            # Leave room for two, or set its singleProcessOOMKill.
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          # The gateway holds this through a takeover, so the pod stays Ready.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /health: the worker replaces its own engines, sooner than a new container would.
          livenessProbe:
            exec:
              command: [shadow-engine, check, gateway, --dir, /tmp/worker]
            timeoutSeconds: 10
            failureThreshold: 12
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
