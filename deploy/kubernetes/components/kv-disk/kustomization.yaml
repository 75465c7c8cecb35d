# The workers keep their KV on one volume, so a new pod has the prefixes that any other has seen.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - claim.yaml

configMapGenerator:
  - name: baton-settings
    behavior: merge
    literals:
      - BATON_KV_DISK_CACHE=/kv
      - BATON_KV_DISK_SIZE=20GiB

patches:
  - target: {kind: Deployment, name: baton-(prefill|decode)}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: kv, mountPath: /kv}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: kv, persistentVolumeClaim: {claimName: baton-kv}}
      - op: add # or each new pod would open the entries to the group
        path: /spec/template/spec/securityContext/fsGroupChangePolicy
        value: OnRootMismatch
