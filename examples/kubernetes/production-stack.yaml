# Values for the chart of vllm-project/production-stack. Its probes stay as they are.
# Leave lmcacheConfig out: it adds a KV connector, which is refused.
#   helm install qwen CHART -f examples/kubernetes/production-stack.yaml
servingEngineSpec:
  securityContext:
    runAsUser: 1000
    fsGroup: 1000 # for the volume of pvcStorage, if you add one
  containerSecurityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  modelSpec:
    - name: qwen
      repository: vllm-shadow # built from examples/Dockerfile
      tag: latest
      modelURL: Qwen/Qwen3-8B
      replicaCount: 2
      requestCPU: 4
      requestMemory: 32Gi # two engines and a spare
      requestGPU: 1
      env:
        - {name: HOME, value: /tmp}
        - {name: USER, value: vllm} # torch wants a name, and the user id may have none
      vllmConfig:
        enablePrefixCaching: true # the chart turns it off otherwise
        tensorParallelSize: 1 # the chart mounts /dev/shm only if this is given
        # The chart leaves the grace period at Kubernetes's 30 s, so the drain must be shorter.
        extraArgs: [--shadow-engine, --shutdown-timeout, "20"]
