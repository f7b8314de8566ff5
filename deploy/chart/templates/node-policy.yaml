{{- if and .Values.admissionPolicy.nodeWrites (or (include "nearfit.writesNodes" .) (include "nearfit.writesNodeStatus" .)) }}
{{- $name := print (include "nearfit.name" .) "-node-writes" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: by-nearfit
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "nearfit.name" . }}'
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
