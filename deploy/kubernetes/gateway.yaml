apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named baton would otherwise set BATON_PORT
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: baton
          args:
            - gateway
            - $(MODEL)
            - "--host=::"
            - --prefill=tcp://baton-prefill:5601
            - --decode=tcp://baton-decode:5602
          envFrom:
            - configMapRef: {name: baton-settings}
            - secretRef: {name: baton-secrets}
          ports:
            - containerPort: 8000
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          startupProbe:
            tcpSocket: {port: 8000}
            periodSeconds: 5
            failureThreshold: 360 # a new pod downloads the model
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          livenessProbe:
            tcpSocket: {port: 8000}
          lifecycle:
            preStop: # new requests still arrive until every node has heard that this pod is going
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-gateway
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gateway}
  ports:
    - port: 8000
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: baton, app.kubernetes.io/component: gateway}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton-gateway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 75}
