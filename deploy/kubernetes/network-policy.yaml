# Gateways may reach both kinds of worker, and prefill may reach decode. Nothing else reaches a worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-prefill
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: prefill}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gateway}
      ports:
        - port: 5601
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-decode
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: decode}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gateway}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: prefill}
      ports:
        - port: 5602
