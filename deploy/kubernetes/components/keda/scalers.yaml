# Every gateway reports every worker, so each query takes a worker's maximum before it sums.
# A threshold is the share of that sum that one pod should have.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: baton-prefill
spec:
  scaleTargetRef: {name: baton-prefill}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus # prompts that are being computed or wait for it; an encoder's workers have no pool
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(max by (worker) (baton_worker_running_sequences{role="prefill"} + baton_worker_waiting_sequences{role="prefill"} and baton_worker_pool_blocks > 0))
        threshold: "2"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: baton-decode
spec:
  scaleTargetRef: {name: baton-decode}
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    - type: prometheus # choices that wait
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(max by (worker) (baton_worker_waiting_sequences{role="decode"}))
        threshold: "4"
    - type: prometheus # the KV in use, in pools
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(max by (worker) (baton_worker_blocks_in_use{role="decode"} / baton_worker_pool_blocks{role="decode"}))
        threshold: "0.75"
