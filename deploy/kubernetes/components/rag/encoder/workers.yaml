apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton
spec:
  # The cluster's DNS may be 30 s out of date, so an old pod stays until gateways can have found the new one.
  minReadySeconds: 40
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: baton}
  template:
    metadata:
      labels: {app.kubernetes.io/name: baton}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named baton would otherwise set BATON_PORT
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prefill
          image: baton
          envFrom:
            - configMapRef: {name: baton-encoders} # and not baton-settings, which describe MODEL
            - secretRef: {name: baton-secrets}
          ports:
            - containerPort: 5601
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2"} # the worker sizes its thread pool by this
          startupProbe:
            exec:
              command: [baton, ping, "tcp://127.0.0.1:5601"]
            timeoutSeconds: 10
            periodSeconds: 5
            failureThreshold: 360 # a new pod downloads the model
          livenessProbe:
            exec:
              command: [baton, ping, "tcp://127.0.0.1:5601"]
            timeoutSeconds: 10
            periodSeconds: 20
          lifecycle:
            preStop: # likewise when a pod is evicted: it serves until its name has gone
              sleep: {seconds: 35}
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
  name: baton
spec:
  clusterIP: None # headless: the name resolves to every pod, and gateways connect to each
  selector: {app.kubernetes.io/name: baton}
  ports:
    - port: 5601
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: baton}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: baton
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: baton}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 75}
