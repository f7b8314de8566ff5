# Made from deploy/chart by 'make manifests'. Replace the image with the one that you built.
apiVersion: v1
kind: Namespace
metadata:
  name: nearfit
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearfit
  namespace: nearfit
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearfit
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nearfit
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nearfit}
subjects:
  - {kind: ServiceAccount, name: nearfit, namespace: nearfit}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nearfit
  namespace: nearfit
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: nearfit
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: node
      app.kubernetes.io/instance: nearfit
      app.kubernetes.io/name: nearfit
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: node
        app.kubernetes.io/instance: nearfit
        app.kubernetes.io/name: nearfit
    spec:
      serviceAccountName: nearfit
      automountServiceAccountToken: true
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
          args: [node]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - name: NEARFIT_CDI_DIR
              value: "/var/run/cdi"
            - name: NEARFIT_CGROUP_ROOT
              value: "/sys/fs/cgroup"
            - name: NEARFIT_DEVICE_PLUGIN_DIR
              value: "/host/device-plugins"
            - name: NEARFIT_DRIVER_ROOTS
              value: "/proc/1/root,/proc/1/root/run/nvidia/driver,/proc/1/root/home/kubernetes/bin/nvidia"
            - name: NEARFIT_KUBELET_DIR
              value: "/host/kubelet"
            - name: NEARFIT_LOG_FORMAT
              value: "json"
            - name: NEARFIT_LOG_ROOT
              value: "/host/log"
            - name: NEARFIT_METRICS_ADDRESS
              value: ":9480"
            - name: NEARFIT_TOOLKIT_CDI_DIRS
              value: "/etc/cdi"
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
            privileged: true
          volumeMounts:
            - name: cgroups
              mountPath: "/sys/fs/cgroup"
              readOnly: false
            - name: pod-logs
              mountPath: "/host/log/pods"
              readOnly: true
            - name: container-logs
              mountPath: "/host/log/containers"
              readOnly: true
            - name: kubelet
              mountPath: "/host/kubelet"
              readOnly: true
              # Or the volumes that other pods had at our start could never be unmounted.
              mountPropagation: HostToContainer
            - name: device-plugins
              mountPath: "/host/device-plugins"
              readOnly: false
            - name: state
              mountPath: "/var/lib/nearfit"
              readOnly: false
            - name: cdi
              mountPath: "/var/run/cdi"
              readOnly: false
            - name: toolkit-cdi
              mountPath: "/etc/cdi"
              readOnly: true
      volumes:
        - name: cgroups
          hostPath: {path: "/sys/fs/cgroup", type: Directory}
        - name: pod-logs
          hostPath: {path: "/var/log/pods", type: Directory}
        - name: container-logs
          hostPath: {path: "/var/log/containers", type: Directory}
        - name: kubelet
          hostPath: {path: "/var/lib/kubelet", type: Directory}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: state
          hostPath: {path: "/var/lib/nearfit", type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}
        - name: toolkit-cdi
          hostPath: {path: "/etc/cdi", type: DirectoryOrCreate}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nearfit-node-writes
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: by-nearfit
      expression: request.userInfo.username == 'system:serviceaccount:nearfit:nearfit'
  variables:
    - name: labels
      expression: "[object, oldObject].map(node, node.metadata.?labels.orValue({}))"
    - name: annotations
      expression: "[object, oldObject].map(node, node.metadata.?annotations.orValue({}))"
    - name: statuses
      expression: "[object, oldObject].map(node, dyn(node.status))"
    - name: otherConditions
      expression: >-
        variables.statuses.map(status,
          status.?conditions.orValue([]).filter(condition, condition.type != 'NearfitGpusHealthy'))
    - name: allocatable
      expression: variables.statuses.map(status, status.?allocatable.orValue({}))
  validations:
    - reason: Forbidden
      message: nearfit may change only the node that it runs on
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - reason: Forbidden
      message: nearfit may change only its own labels and the nearfit.io/books annotation
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences
        && variables.labels.all(labels, labels.all(key,
             key in ['nearfit.io/gpu-model', 'nearfit.io/gpu-memory-gib', 'nearfit.io/gpu-count']
             || variables.labels[0][?key] == variables.labels[1][?key]))
        && variables.annotations.all(annotations, annotations.all(key,
             key == 'nearfit.io/books' || variables.annotations[0][?key] == variables.annotations[1][?key]))
    # A write to the status can change the metadata too.
    - reason: Forbidden
      message: nearfit may change no label or annotation through the node's status
      expression: >-
        request.?subResource.orValue('') != 'status'
        || (variables.labels[0] == variables.labels[1] && variables.annotations[0] == variables.annotations[1])
    - reason: Forbidden
      message: nearfit may change only its own condition and allocatable counts in the node's status
      expression: >-
        variables.otherConditions[0] == variables.otherConditions[1]
        && variables.statuses.all(status, status.all(field,
             field in ['conditions', 'allocatable'] || variables.statuses[0][?field] == variables.statuses[1][?field]))
    - reason: Forbidden
      message: nearfit may only lower the allocatable counts of its own resources
      expression: >-
        variables.allocatable.all(counts, counts.all(name,
          name in variables.allocatable[0] && name in variables.allocatable[1]
          && (variables.allocatable[0][name] == variables.allocatable[1][name]
              || ((name == 'nvidia.com/gpu' || name.startsWith('nearfit.io/'))
                  && quantity(variables.allocatable[0][name]).isLessThan(quantity(variables.allocatable[1][name]))))))
---
# The same rules as the node's, which a test holds them to.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nearfit-requests
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
spec:
  # The node checks again, so a fault in this policy need not stop the cluster's pods.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets, replicasets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  matchConditions:
    # A workload from before the policy can still be scaled and deleted.
    - name: new-or-changed
      expression: >-
        oldObject == null || (has(dyn(object).spec.jobTemplate) ? dyn(object).spec.jobTemplate.spec : dyn(object).spec).?template.spec.orValue(dyn(object).spec)
        != (has(dyn(oldObject).spec.jobTemplate) ? dyn(oldObject).spec.jobTemplate.spec : dyn(oldObject).spec).?template.spec.orValue(dyn(oldObject).spec)
  variables:
    - name: spec
      expression: >-
        (has(dyn(object).spec.jobTemplate) ? dyn(object).spec.jobTemplate.spec : dyn(object).spec).?template.spec.orValue(dyn(object).spec)
    - name: containers
      expression: >-
        (variables.spec.containers + variables.spec.?initContainers.orValue([]))
        .filter(c, c.?resources.?limits.orValue({}).exists(key, key.startsWith('nearfit.io/')))
    - name: asks
      expression: >-
        variables.containers.map(c, {
          'who': dyn('container "' + c.name + '": '),
          'names': dyn(c.resources.limits.filter(key, key.startsWith('nearfit.io/'))),
          'nearfit.io/gpu-memory-gib': dyn([quantity(string(c.resources.limits[?'nearfit.io/gpu-memory-gib'].orValue('0'))).asApproximateFloat()].map(x, int(x > 1e18 ? 1e18 : x))[0]),
          'nearfit.io/gpu-percent': dyn([quantity(string(c.resources.limits[?'nearfit.io/gpu-percent'].orValue('0'))).asApproximateFloat()].map(x, int(x > 1e18 ? 1e18 : x))[0]),
          'nearfit.io/gpu-count': dyn([quantity(string(c.resources.limits[?'nearfit.io/gpu-count'].orValue('0'))).asApproximateFloat()].map(x, int(x > 1e18 ? 1e18 : x))[0]),
          'nearfit.io/numa-memory-gib': dyn([quantity(string(c.resources.limits[?'nearfit.io/numa-memory-gib'].orValue('0'))).asApproximateFloat()].map(x, int(x > 1e18 ? 1e18 : x))[0]),
          'whole': dyn([quantity(string(c.resources.limits[?'nvidia.com/gpu'].orValue('0'))).asApproximateFloat()].map(x, int(x > 1e18 ? 1e18 : x))[0])
        })
    - name: wrongAmounts
      expression: >-
        variables.asks.map(a, a.names.map(key,
          !(key in a) ? a.who + key + ' is unknown. Under nearfit.io/ there are gpu-memory-gib, gpu-percent, gpu-count and numa-memory-gib.'
          : a[key] < 1048576 ? ''
          : !key.endsWith('-gib') ? a.who + key + ' is ' + string(a[key]) + '. Write a whole number from 0 to 1048575.'
          : a.who + key + ' counts GiB, but ' + string(a[key]) + ' looks like bytes. Write '
            + string(a[key] % 1000000000 == 0 ? a[key] / 1000000000 : (a[key] + 1073741823) / 1073741824) + ', with no unit.'
        ).filter(text, text != '')).filter(texts, size(texts) > 0).map(texts, texts[0])
    - name: slices
      expression: >-
        variables.asks.map(a, {
          'who': a.who, 'whole': a.whole,
          'memory': a['nearfit.io/gpu-memory-gib'], 'percent': a['nearfit.io/gpu-percent'], 'count': a['nearfit.io/gpu-count'],
          'needed': dyn(a['nearfit.io/gpu-percent'] > 100 ? (a['nearfit.io/gpu-percent'] + 99) / 100 : 1)
        })
    - name: wrongSlices
      expression: >-
        variables.slices.map(s, [s.count > 0 ? s.count : s.needed].map(gpus,
          s.memory + s.percent == 0 ? (s.count == 0 ? ''
            : s.who + 'nearfit.io/gpu-count needs nearfit.io/gpu-memory-gib beside it, or nearfit.io/gpu-percent. Add one.')
          : s.whole > 0 ? s.who + 'it asks for both a slice and nvidia.com/gpu. Keep one of them.'
          : gpus < s.needed ? s.who + 'nearfit.io/gpu-percent: ' + string(s.percent) + ' needs ' + string(s.needed)
            + ' GPUs, but nearfit.io/gpu-count is ' + string(gpus) + '. Raise the count or lower the percent.'
          : s.memory % gpus == 0 && s.percent % gpus == 0 ? ''
          : [s.memory % gpus != 0 ? s.memory : s.percent].map(total,
              s.who + (s.memory % gpus != 0 ? 'nearfit.io/gpu-memory-gib: ' : 'nearfit.io/gpu-percent: ') + string(total)
              + ' does not divide among ' + string(gpus) + ' GPUs. Ask for a multiple of ' + string(gpus)
              + ', such as ' + string(total + gpus - total % gpus) + '.')[0]
        )[0]).filter(text, text != '')
  validations:
    - expression: size(variables.wrongAmounts) == 0
      messageExpression: string(variables.wrongAmounts[0])
    - expression: size(variables.wrongSlices) == 0
      messageExpression: string(variables.wrongSlices[0])
    - expression: size(variables.containers) <= 64
      message: more than 64 containers ask for nearfit's resources. Split the pod.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nearfit-node-writes
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: nearfit-node-writes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nearfit-requests
  labels:
    app.kubernetes.io/name: nearfit
    app.kubernetes.io/instance: "nearfit"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: nearfit-requests
  validationActions: [Deny]
