apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../encoder]
nameSuffix: -embedder
labels:
  - {pairs: {app.kubernetes.io/component: embedder}, includeSelectors: true}

patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args
        value: [prefill, $(EMBEDDER), --revision=$(EMBEDDER_REVISION), "--listen=tcp://[::]:5601"]
