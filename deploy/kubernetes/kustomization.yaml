apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - gateway.yaml
  - prefill.yaml
  - decode.yaml
  - network-policy.yaml

components: [] # any of components/keda, components/kv-disk, components/rag and components/ranks

# Build the Dockerfile, push the image where your cluster can pull it, and name it here.
images:
  - name: baton
    newName: registry.example.com/baton
    newTag: 0.1.0

# Every role gets these, and any BATON_* variable that you add.
configMapGenerator:
  - name: baton-settings
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - BATON_REVISION= # a commit on the hub; without one, pods that start later may get a newer model
      - BATON_KV_CACHE_MEMORY=2GiB
