{{- if and .Values.admissionPolicy.nodeWrites (include "nearfit.writesNodes" .) }}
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
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: by-nearfit
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "nearfit.name" . }}'
  variables:
    - name: labels
      expression: "[object, oldObject].map(node, node.metadata.?labels.orValue({}))"
    - name: annotations
      expression: "[object, oldObject].map(node, node.metadata.?annotations.orValue({}))"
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
