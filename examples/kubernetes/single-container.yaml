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
      terminationGracePeriodSeconds: 60 # the sleep, a drain of up to 30, and the stop
      containers:
        - name: worker
          image: vllm-shadow
          args: [Qwen/Qwen3-8B, --shadow-engine]
          env:
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm} # torch wants a name, and the user id may have none
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Two engines and a spare. There is no limit on memory, since at one the kubelet by
            # default kills the whole container, and so both engines.
            requests: {cpu: 4, memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
          lifecycle:
            preStop: # a drain refuses new requests, so let the Service forget the pod first
              sleep: {seconds: 10}
          startupProbe:
            httpGet: &health {path: /health, port: http}
            failureThreshold: 180 # half an hour, for the download too
          readinessProbe:
            httpGet: *health
            periodSeconds: 5
          livenessProbe:
            httpGet: *health
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: home
          emptyDir: {}
