---
# Three nodes on a Postgres and a Redis that run elsewhere. The Secret "carom" contains their settings:
# see docs/deploy.md. A StatefulSet, so that unsent clicks outlive a pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: carom
spec:
  replicas: 3
  serviceName: carom-admin
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: carom}
  template:
    metadata:
      labels: {app.kubernetes.io/name: carom}
    spec:
      automountServiceAccountToken: false
      # A Service called carom would add variables that start with CAROM_.
      enableServiceLinks: false
      # The drain period, then up to 30 s for in-flight requests, webhooks and the final click flush.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: carom}
      containers:
        - name: carom
          image: carom:0.2.0
          envFrom:
            - secretRef: {name: carom}
          env:
            - {name: CAROM_ADMIN_LISTEN, value: "0.0.0.0:9090"}
            - {name: CAROM_DRAIN, value: 15s}
            - {name: CAROM_LOG_FORMAT, value: json}
            # Without a CPU limit, a node would start an event loop per core of the machine.
            - {name: CAROM_WORKERS, value: "2"}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: "2", memory: 512Mi}
            # Covers the cache and every buffer at its maximum size.
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
# Redirect traffic. Point the ingress here.
apiVersion: v1
kind: Service
metadata:
  name: carom
spec:
  selector: {app.kubernetes.io/name: carom}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# The API, and metrics that need no key.
apiVersion: v1
kind: Service
metadata:
  name: carom-admin
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: carom}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: carom
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: carom}
