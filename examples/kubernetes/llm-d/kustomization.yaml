# llm-d deploys its model servers with Kustomize. Add this folder to an overlay of your own:
#   resources: [llm-d/guides/optimized-baseline/modelserver/gpu/vllm/base]
#   components: [shadow-engine/examples/kubernetes/llm-d]
# The guide's model, options and probes stay as they are.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: &decode {kind: Deployment, labelSelector: llm-d.ai/role=decode}
    path: worker.yaml
  - target: *decode
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --shadow-engine}
