# KServe merges this over its preset for vLLM, which has the command, the probes and the volumes.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: qwen
spec:
  model: {uri: "hf://Qwen/Qwen3-8B", name: Qwen/Qwen3-8B}
  replicas: 2
  router: {gateway: {}, route: {}, scheduler: {}}
  template:
    terminationGracePeriodSeconds: 60 # the preset's sleep of 15, the drain, and the stop
    containers:
      - name: main
        image: vllm-shadow # built from examples/Dockerfile
        args: [--shadow-engine, --shutdown-timeout, "30"]
        env:
          - {name: USER, value: vllm} # torch wants a name, and the user id may have none
        resources:
          requests: {cpu: 4, memory: 32Gi} # two engines and a spare
          limits: {nvidia.com/gpu: 1}
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
