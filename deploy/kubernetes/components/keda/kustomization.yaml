# Scales the workers on their queues and their KV use, in place of their CPU use.
# It needs KEDA, and a Prometheus that scrapes the gateways: name that in scalers.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - scalers.yaml

patches:
  - target: {kind: HorizontalPodAutoscaler, name: baton-(prefill|decode)}
    patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: any}
