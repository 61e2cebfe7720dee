apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  template:
    spec:
      # llm-d's sleep of 15, its --shutdown-timeout of up to 45, and the stop.
      terminationGracePeriodSeconds: 75
      containers:
        - name: modelserver
          image: vllm-shadow # built from examples/Dockerfile
          env:
            - {name: HOME, value: /tmp}
            - {name: USER, value: vllm} # torch wants a name, and the user id may have none
          resources: # two engines and a spare; the guide's own limit is for one engine
            requests: {memory: 32Gi}
            limits: {memory: 96Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
