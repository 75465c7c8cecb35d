# Only gateways may reach an encoder's workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-encoders
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: baton}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [embedder, reranker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gateway}
      ports:
        - port: 5601
