apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../encoder]
nameSuffix: -reranker
labels:
  - {pairs: {app.kubernetes.io/component: reranker}, includeSelectors: true}

patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args
        value: [prefill, $(RERANKER), --revision=$(RERANKER_REVISION), "--listen=tcp://[::]:5601"]
