# One pipeline in two pods. One runs it, and the other stands by to take over. First:
#
#   kubectl create secret generic lockstep --from-env-file=lockstep.env
#
# where the file sets LOCKSTEP_SOURCE, LOCKSTEP_TARGET and LOCKSTEP_TOKEN.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
spec:
  replicas: 2
  selector:
    matchLabels: {app: lockstep}
  # One pod is replaced at a time, and the next only once the pipeline is ready.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: lockstep}
    spec:
      automountServiceAccountToken: false
      # The variables that Kubernetes would set for the Service start with LOCKSTEP_ too.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: lockstep}
      containers:
        - name: lockstep
          image: registry.example.com/lockstep:latest # built from the Dockerfile
          args: [run, --listen, "0.0.0.0:8080"]
          envFrom:
            - secretRef: {name: lockstep}
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi} # 256 MB, three times the largest row, and pg_dump
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp} # large transactions wait here
      volumes:
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app: lockstep}
  # The dashboard and the metrics matter most while the pipeline is not ready.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 8080, targetPort: http}
