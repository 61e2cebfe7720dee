# Selects the pods of single-container.yaml or joined-pod.yaml. Only the gateway's port is listed:
# it stays up through a takeover, and serves the active engine's /metrics to the endpoint picker.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: qwen
spec:
  selector:
    matchLabels: {app: qwen}
  targetPorts:
    - number: 8000
  endpointPickerRef: # the Service of the picker that you run already
    name: qwen-epp
    port: {number: 9002}
