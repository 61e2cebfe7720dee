# Two engines, GMS and the gateway, each in a container of its own. They share one folder, which
# has the lock, and one GPU. The device plugin gives a GPU to one container only, so the GPU comes
# from a claim that all three name: Kubernetes 1.34 or newer, with NVIDIA's DRA driver.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen
spec:
  replicas: 1
  selector:
    matchLabels: {app: qwen}
  template:
    metadata:
      labels: {app: qwen}
    spec:
      # The sleep, a drain of up to 30 for the engines and then for the gateway, and the stops.
      terminationGracePeriodSeconds: 90
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu}
      initContainers: # sidecars: they start before the engines, and stop after them
        - name: gms
          image: vllm-shadow
          restartPolicy: Always
          command: [shadow-engine, gms, --dir, /run/shadow/worker]
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            claims: [{name: gpu}]
          securityContext: &unprivileged # one user for all, since the folder is private to it
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: &mounts
            - {name: shadow, mountPath: /run/shadow}
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
          livenessProbe:
            exec:
              command: [shadow-engine, check, gms, --dir, /run/shadow/worker]
            timeoutSeconds: 10
        - name: gateway
          image: vllm-shadow
          restartPolicy: Always
          command: [shadow-engine, gateway, --dir, /run/shadow/worker, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 1, memory: 1Gi} # open requests may take up to 4 GiB
          securityContext: *unprivileged
          volumeMounts: *mounts
          livenessProbe:
            exec:
              command: [shadow-engine, check, gateway, --dir, /run/shadow/worker]
            timeoutSeconds: 10
          # The pod's only readiness check, so a parked or starting shadow never makes it unready.
          readinessProbe:
            exec:
              command: [shadow-engine, check, ready, --dir, /run/shadow/worker]
            periodSeconds: 5
            timeoutSeconds: 10
      containers:
        - name: engine-a
          image: vllm-shadow
          # A pod is unready while any of its containers restarts, so the engine is restarted
          # inside the container.
          command: &restarting
            - bash
            - -c
            - |
              trap 'kill $!; wait; exit' TERM
              while true; do "$@" & wait; sleep 1 & wait; done
            - engine
          args: &engine [vllm, serve, Qwen/Qwen3-8B, --shadow-join, --shadow-dir, /run/shadow/worker]
          env: &user
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm} # torch wants a name, and the user id may have none
          resources: &one-engine
            requests: {cpu: 2, memory: 16Gi}
            claims: [{name: gpu}]
          securityContext: *unprivileged
          lifecycle: &unhurried
            preStop: # a drain refuses new requests, so let the Service forget the pod first
              sleep: {seconds: 10}
          volumeMounts: *mounts
          livenessProbe: &alive
            exec:
              command: [shadow-engine, check, engine, --dir, /run/shadow/worker]
            timeoutSeconds: 10
            failureThreshold: 12
        - name: engine-b
          image: vllm-shadow
          command: *restarting
          args: *engine
          env: *user
          resources: *one-engine
          securityContext: *unprivileged
          lifecycle: *unhurried
          volumeMounts: *mounts
          livenessProbe: *alive
      volumes:
        - name: shadow
          emptyDir: {medium: Memory}
        - name: shm
          emptyDir: {medium: Memory}
        - name: home # one download of the model, and one compilation
          emptyDir: {}
