{{- define "nearfit.podSpec" -}}
(has(dyn({{ . }}).spec.jobTemplate) ? dyn({{ . }}).spec.jobTemplate.spec : dyn({{ . }}).spec).?template.spec.orValue(dyn({{ . }}).spec)
{{- end -}}
{{- define "nearfit.amount" -}}
dyn([quantity(string(c.resources.limits[?'{{ . }}'].orValue('0'))).asApproximateFloat()].map(x, int(x > 1e18 ? 1e18 : x))[0])
{{- end -}}

{{- if and .Values.admissionPolicy.requireGpuMemory (not .Values.admissionPolicy.requests) }}
  {{- fail "admissionPolicy.requireGpuMemory is a rule of the policy that admissionPolicy.requests installs. Set both to true." }}
{{- end }}
{{- if and .Values.admissionPolicy.requests (eq .Values.mode "node") }}
{{- $name := print (include "nearfit.name" .) "-requests" -}}
# The same rules as the node's, which a test holds them to.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
spec:
  # The node checks again, so a fault in this policy need not stop the cluster's pods.
  {{- /* It does not check requireGpuMemory, on which quotas may depend. */}}
  failurePolicy: {{ .Values.admissionPolicy.requireGpuMemory | default false | ternary "Fail" "Ignore" }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets, replicasets]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
  matchConditions:
    # A workload from before the policy can still be scaled and deleted.
    - name: new-or-changed
      expression: >-
        oldObject == null || {{ include "nearfit.podSpec" "object" }}
        != {{ include "nearfit.podSpec" "oldObject" }}
  variables:
    - name: spec
      expression: >-
        {{ include "nearfit.podSpec" "object" }}
    - name: containers
      expression: >-
        (variables.spec.containers + variables.spec.?initContainers.orValue([]))
        .filter(c, c.?resources.?limits.orValue({}).exists(key, key.startsWith('nearfit.io/')))
    - name: asks
      expression: >-
        variables.containers.map(c, {
          'who': dyn('container "' + c.name + '": '),
          'names': dyn(c.resources.limits.filter(key, key.startsWith('nearfit.io/'))),
          'nearfit.io/gpu-memory-gib': {{ include "nearfit.amount" "nearfit.io/gpu-memory-gib" }},
          'nearfit.io/gpu-percent': {{ include "nearfit.amount" "nearfit.io/gpu-percent" }},
          'nearfit.io/gpu-count': {{ include "nearfit.amount" "nearfit.io/gpu-count" }},
          'nearfit.io/numa-memory-gib': {{ include "nearfit.amount" "nearfit.io/numa-memory-gib" }},
          'whole': {{ include "nearfit.amount" "nvidia.com/gpu" }}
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
          {{- if .Values.admissionPolicy.requireGpuMemory }}
          : s.memory == 0 ? s.who + 'nearfit.io/gpu-percent needs nearfit.io/gpu-memory-gib beside it. Add the GiB that it will use.'
          {{- end }}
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
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
