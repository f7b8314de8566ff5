# Made from deploy/chart by 'make manifests'. Replace the image with the one that you built.
apiVersion: v1
kind: Namespace
metadata:
  name: nearfit-exporter
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearfit-exporter
  namespace: nearfit-exporter
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit-exporter"
    app.kubernetes.io/component: exporter
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nearfit-exporter
  namespace: nearfit-exporter
  labels:
    app.kubernetes.io/component: exporter
    app.kubernetes.io/instance: nearfit-exporter
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: exporter
      app.kubernetes.io/instance: nearfit-exporter
      app.kubernetes.io/name: nearfit
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: exporter
        app.kubernetes.io/instance: nearfit-exporter
        app.kubernetes.io/name: nearfit
    spec:
      serviceAccountName: nearfit-exporter
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      hostNetwork: false
      terminationGracePeriodSeconds: 10
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nearfit.io/paused
                operator: DoesNotExist
      containers:
        - name: nearfit
          image: "nearfit:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [exporter]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - name: NEARFIT_CGROUP_ROOT
              value: "/host/cgroup"
            - name: NEARFIT_LOG_FORMAT
              value: "json"
            - name: NEARFIT_LOG_ROOT
              value: "/host/log"
            - name: NEARFIT_METRICS_ADDRESS
              value: ":9480"
          ports:
            - {name: metrics, containerPort: 9480}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              cpu: 2
              memory: 512Mi
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - name: cgroups
              mountPath: "/host/cgroup"
              readOnly: true
            - name: pod-logs
              mountPath: "/host/log/pods"
              readOnly: true
            - name: container-logs
              mountPath: "/host/log/containers"
              readOnly: true
            - name: pod-resources
              mountPath: "/var/lib/kubelet/pod-resources"
              readOnly: true
            - name: holds
              mountPath: "/var/lib/nearfit/holds"
              readOnly: false
            - {name: state, mountPath: /var/lib/nearfit}
      volumes:
        - name: cgroups
          hostPath: {path: "/sys/fs/cgroup", type: Directory}
        - name: pod-logs
          hostPath: {path: "/var/log/pods", type: Directory}
        - name: container-logs
          hostPath: {path: "/var/log/containers", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: holds
          hostPath: {path: "/var/lib/nearfit/exporter-holds", type: DirectoryOrCreate}
        - {name: state, emptyDir: {sizeLimit: 1Mi}}
