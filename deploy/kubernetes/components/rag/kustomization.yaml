# An embedder and a reranker behind the same gateways. Their workers' flags are in embedder/ and reranker/.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - embedder
  - reranker
  - network-policy.yaml

configMapGenerator:
  - name: baton-encoders
    literals:
      - EMBEDDER=sentence-transformers/all-MiniLM-L6-v2
      - EMBEDDER_REVISION=main # name a commit, or pods that start later may get a newer model
      - RERANKER=cross-encoder/ms-marco-MiniLM-L6-v2
      - RERANKER_REVISION=main

patches:
  - target: {kind: Deployment, name: baton-gateway}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {configMapRef: {name: baton-encoders}}
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          [gateway, $(MODEL), $(EMBEDDER), $(RERANKER), "--host=::",
           "--prefill=tcp://baton-prefill:5601", "--decode=tcp://baton-decode:5602",
           --for, $(EMBEDDER), --revision=$(EMBEDDER_REVISION), "--prefill=tcp://baton-embedder:5601",
           --for, $(RERANKER), --revision=$(RERANKER_REVISION), "--prefill=tcp://baton-reranker:5601"]
