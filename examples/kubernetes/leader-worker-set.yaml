# One worker on two hosts. The image is built from examples/Dockerfile. First make its secret:
#   kubectl create secret generic shadow-peer --from-literal=key="$(openssl rand -hex 32)"
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: qwen
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: None # the other pod waits for one that restarts, and the head holds requests
    leaderTemplate:
      metadata:
        labels: {app: qwen}
      spec:
        terminationGracePeriodSeconds: 60 # the sleep, a drain of up to 30, and the stop
        containers:
          - &container
            name: worker
            image: vllm-shadow
            args:
              - Qwen/Qwen3-235B-A22B
              - --tensor-parallel-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --shadow-engine
            env:
              - {name: HOME, value: /home/vllm}
              - {name: USER, value: vllm} # torch wants a name, and the user id may have none
              - name: SHADOW_PEER_KEY
                valueFrom:
                  secretKeyRef: {name: shadow-peer, key: key}
            ports:
              - {name: http, containerPort: 8000}
            resources:
              requests: {cpu: 32, memory: 256Gi}
              limits: {nvidia.com/gpu: 8}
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
              preStop: # on both, or the follower would leave before the head began to drain
                sleep: {seconds: 10}
            startupProbe:
              httpGet: &health {path: /health, port: http}
              failureThreshold: 360 # an hour, for the download too
            readinessProbe:
              httpGet: *health
              periodSeconds: 5
        volumes: &volumes
          - name: shm
            emptyDir: {medium: Memory}
          - name: home
            emptyDir: {}
    workerTemplate:
      spec:
        terminationGracePeriodSeconds: 60
        containers:
          - <<: *container
            args:
              - Qwen/Qwen3-235B-A22B
              - --tensor-parallel-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --headless
              - --shadow-engine
            ports: []
            startupProbe: null
            readinessProbe: null
        volumes: *volumes
