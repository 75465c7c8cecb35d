# Each worker's pod runs two ranks, which talk on its loopback. If one ends, the container restarts with both.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: baton-settings
    behavior: merge
    literals:
      - BATON_TENSOR_PARALLEL_SIZE=2

patches:
  - target: {kind: Deployment, name: baton-(prefill|decode)}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "4", memory: 5Gi}, limits: {cpu: "4"}}
