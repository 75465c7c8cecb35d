# The workers of one embedder or reranker. A folder beside this one gives them their name and their arguments.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [workers.yaml]
