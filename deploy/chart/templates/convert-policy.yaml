{{/* The rule of `nearfit convert`, in CEL. A test holds the two to the same results. */}}

{{/* Given a resource and its largest amount: the container's amount, -1 if it has none, or -2 if it is wrong. */}}
{{- define "nearfit.convert.amount" -}}
dyn([[c.limits, c.requests].filter(m, '{{ first . }}' in m).map(m, quantity(string(m['{{ first . }}'])).asApproximateFloat())]
.map(x, size(x) == 0 ? -1 : x.all(n, n == x[0] && n >= 0.0 && n <= {{ last . }}.0 && n == double(int(n))) ? int(x[0]) : -2)[0])
{{- end -}}

{{/* Given an annotation: its items. */}}
{{- define "nearfit.convert.items" -}}
variables.annotations[?'{{ . }}'].orValue('').split(',').map(item, item.trim()).filter(item, item != '')
{{- end -}}

{{/* Given an annotation, its largest number and the number for its absence: the number, or 0 if it is wrong. */}}
{{- define "nearfit.convert.number" -}}
[variables.annotations[?'{{ index . 0 }}'].orValue('{{ index . 2 }}').trim()].map(t, t.matches('^[0-9]{1,9}$') && int(t) <= {{ index . 1 }} ? int(t) : 0)[0]
{{- end -}}

{{/* What both policies share. `problems` is empty for a pod that can be converted. */}}
{{- define "nearfit.convert.rule" -}}
{{- $hami := "['nvidia.com/gpumem', 'nvidia.com/gpumem-percentage', 'nvidia.com/gpucores', 'nvidia.com/priority']" -}}
# A fault here stops only the pods that the condition below matches. Unconverted, they could start with no GPU.
failurePolicy: Fail
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
matchConditions:
  - name: written-for-hami-or-kai
    expression: >-
      object.spec.?schedulerName.orValue('') in ['hami-scheduler', 'kai-scheduler']
      || ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices', 'hami.io/gpu-scheduler-policy', 'nvidia.com/vgpu-mode',
        'nvidia.com/use-gpuuuid', 'nvidia.com/nouse-gpuuuid', 'nvidia.com/use-gputype', 'nvidia.com/nouse-gputype'
      ].exists(key, key in object.metadata.?annotations.orValue({}))
      || (object.spec.?initContainers.orValue([]) + object.spec.?containers.orValue([])).exists(c, {{ $hami }}
        .exists(key, key in c.?resources.?limits.orValue({}) || key in c.?resources.?requests.orValue({})))
variables:
  - name: annotations
    expression: object.metadata.?annotations.orValue({})
  {{- range list "initContainers" "containers" }}
  - name: {{ . }}Names
    expression: object.spec.?{{ . }}.orValue([]).map(c, c.name)
  {{- end }}
  - name: containers
    expression: >-
      []
      {{- range list "initContainers" "containers" }}
      + object.spec.?{{ . }}.orValue([]).map(c, {
        'name': dyn(c.name),
        'path': dyn('/spec/{{ . }}/' + string(variables.{{ . }}Names.indexOf(string(c.name))) + '/resources/'),
        'limits': dyn(c.?resources.?limits.orValue({})),
        'requests': dyn(c.?resources.?requests.orValue({}))
      })
      {{- end }}
  - name: hamiAmounts
    expression: >-
      variables.containers.filter(c, {{ $hami }}.exists(key, key in c.limits || key in c.requests)).map(c, {
        'container': dyn(c),
        'gpu': {{ include "nearfit.convert.amount" (list "nvidia.com/gpu" 1000) | nindent 8 }},
        'gpumem': {{ include "nearfit.convert.amount" (list "nvidia.com/gpumem" 999999) | nindent 8 }},
        'share': {{ include "nearfit.convert.amount" (list "nvidia.com/gpumem-percentage" 100) | nindent 8 }},
        'cores': {{ include "nearfit.convert.amount" (list "nvidia.com/gpucores" 100000) | nindent 8 }}
      })
  - name: hamiAsks
    expression: >-
      variables.hamiAmounts.map(a, [a.cores > 100 ? 100 : a.cores >= 0 ? int(a.cores) : a.share == 100 ? 100 : 0].map(cores, {
        'container': a.container,
        'gpus': dyn(a.gpu >= 0 ? int(a.gpu) : [a.gpumem, a.share, a.cores].exists(n, n >= 0) ? 1 : 0),
        'gib': dyn(a.gpumem > 0 ? (a.gpumem + 1023) / 1024 : 0),
        'percent': dyn(a.gpumem > 0 ? cores : a.share <= 0 ? 100 : [int(a.share), cores].max())
      })[0])
  - name: kaiKeys
    expression: >-
      ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices'].filter(key, key in variables.annotations)
  - name: kaiGpus
    expression: >-
      {{ include "nearfit.convert.number" (list "gpu-fraction-num-devices" 1000 1) }}
  - name: kaiMib
    expression: >-
      {{ include "nearfit.convert.number" (list "gpu-memory" 999999 0) }}
  # It is read digit by digit, because 0.07 * 100 is above 7 in floating point.
  - name: kaiPercent
    expression: >-
      [variables.annotations[?'gpu-fraction'].orValue('').trim()].map(t, !t.matches('^0?[.][0-9]{1,30}$') ? 0
        : [t.split('.')[1] + '00'].map(d, int(d.substring(0, 2)) + (d.substring(2).matches('[1-9]') ? 1 : 0))[0])[0]
  - name: kaiAsks
    expression: >-
      variables.containers.filter(c, size(variables.kaiKeys) > 0 && ('gpu-fraction-container-name' in variables.annotations
        ? c.name == variables.annotations['gpu-fraction-container-name'] : c.path == '/spec/containers/0/resources/')
      ).map(c, {
        'container': dyn(c), 'gpus': dyn(variables.kaiGpus),
        'gib': dyn((variables.kaiMib + 1023) / 1024), 'percent': dyn(variables.kaiPercent)
      })
  - name: asks
    expression: >-
      (variables.hamiAsks + variables.kaiAsks).map(a, [a.gpus > 0 && (a.gib > 0 || a.percent < 100)].map(slice, {
        'container': a.container, 'slice': dyn(slice), 'shared': dyn(slice && a.percent < 100),
        'nvidia.com/gpu': dyn(slice ? 0 : a.gpus),
        'nearfit.io/gpu-count': dyn(slice && a.gpus > 1 ? a.gpus : 0),
        'nearfit.io/gpu-memory-gib': dyn(slice ? a.gpus * a.gib : 0),
        'nearfit.io/gpu-percent': dyn(slice ? a.gpus * a.percent : 0)
      })[0])
  - name: hasWholeGpus
    expression: >-
      variables.asks.exists(a, a['nvidia.com/gpu'] > 0) || variables.containers.exists(c,
        [c.limits, c.requests].exists(m, string(m[?'nvidia.com/gpu'].orValue('0')) != '0')
        && !variables.asks.exists(a, a.container.path == c.path))
  - name: uuidLists
    expression: >-
      ['nvidia.com/use-gpuuuid', 'nvidia.com/nouse-gpuuuid'].filter(key, variables.annotations[?key].orValue('').matches('[^,\\s]'))
  - name: uuids
    expression: >-
      {{ include "nearfit.convert.items" "nvidia.com/use-gpuuuid" }}
  - name: excludedUuids
    expression: >-
      {{ include "nearfit.convert.items" "nvidia.com/nouse-gpuuuid" }}
  - name: uuidText
    expression: (variables.uuids + variables.excludedUuids.map(uuid, '!' + uuid)).join(',')
  - name: policies
    expression: >-
      {{ include "nearfit.convert.items" "hami.io/gpu-scheduler-policy" }}
  - name: gpuPolicy
    expression: >-
      'nearfit.io/gpu-policy' in variables.annotations ? ''
      : 'spread' in variables.policies ? 'spread' : 'binpack' in variables.policies ? 'pack' : ''
  - name: hamiProblems
    expression: >-
      variables.hamiAmounts.map(a, a.gpu == -2 ? 'nvidia.com/gpu is wrong. Write a plain number of GPUs from 0 to 1000'
        : a.gpumem == -2 ? 'nvidia.com/gpumem is wrong. Write a plain number of MiB from 0 to 999999'
        : a.share == -2 ? 'nvidia.com/gpumem-percentage is wrong. Write a plain number of percent from 0 to 100'
        : a.cores == -2 ? 'nvidia.com/gpucores is wrong. Write a plain number of percent from 0 to 100000' : ''
      ).filter(text, text != '').map(text, text + ', the same in limits and requests.')
  - name: kaiProblem
    expression: >-
      size(variables.kaiKeys) == 0 ? ''
      : 'gpu-fraction' in variables.kaiKeys && 'gpu-memory' in variables.kaiKeys
        ? 'the pod has both gpu-fraction and gpu-memory. Keep one of them.'
      : variables.kaiKeys[0] == 'gpu-fraction-num-devices'
        ? 'gpu-fraction-num-devices needs gpu-fraction or gpu-memory beside it. Add one.'
      : variables.kaiGpus == 0 ? 'gpu-fraction-num-devices is wrong. Write a plain number of GPUs from 1 to 1000.'
      : variables.kaiMib + variables.kaiPercent == 0 ? (variables.kaiKeys[0] == 'gpu-memory'
        ? 'gpu-memory is wrong. Write a plain number of MiB from 1 to 999999.'
        : 'gpu-fraction is wrong. Write a number between 0 and 1, as in 0.5.')
      : size(variables.hamiAmounts) > 0 || variables.containers.exists(c, 'nvidia.com/gpu' in c.limits || 'nvidia.com/gpu' in c.requests)
        ? 'the pod has both ' + variables.kaiKeys[0] + ' and a container with nvidia.com/ resources. Keep one of them.'
      : size(variables.kaiAsks) == 0 ? 'the pod has no such container. Name one of its containers in gpu-fraction-container-name.'
      : ''
  - name: otherProblem
    expression: >-
      variables.asks.exists(a, ['nearfit.io/gpu-memory-gib', 'nearfit.io/gpu-percent', 'nearfit.io/gpu-count']
        .exists(key, key in a.container.limits || key in a.container.requests))
        ? "a container has both nearfit's and HAMi's or KAI's request. Keep one of them."
      {{- range list "nvidia.com/use-gputype" "nvidia.com/nouse-gputype" }}
      : variables.annotations[?'{{ . }}'].orValue('').trim() != ''
        ? 'nearfit cannot choose a GPU by part of its name. Replace {{ . }} with a node affinity on the label nearfit.io/gpu-model.'
      {{- end }}
      : !variables.annotations[?'nvidia.com/vgpu-mode'].orValue('').trim().matches('^$|hami-core|mps')
        ? 'nvidia.com/vgpu-mode allows only MIG, but nearfit creates no MIG instances. Remove it to get a slice.'
      : 'mutex' in variables.policies && variables.asks.exists(a, a.shared)
        ? 'nearfit has no mutex policy. Write nvidia.com/gpucores: 100 to have the GPU alone, or remove mutex.'
      : size(variables.uuidLists) == 0 ? ''
      : variables.hasWholeGpus
        ? 'the kubelet chooses whole GPUs, so ' + variables.uuidLists[0] + ' would not hold. Remove it, or ask for a slice with nvidia.com/gpumem.'
      : 'nearfit.io/gpu-uuid' in variables.annotations
        ? 'the pod has both ' + variables.uuidLists[0] + ' and nearfit.io/gpu-uuid. Keep one of them.'
      : size(variables.uuidText) > 8192 ? 'the list of UUIDs is over 8192 characters. Shorten it.'
      : (variables.uuids + variables.excludedUuids).exists(uuid, !uuid.matches('^GPU-[0-9A-Za-z-]+$'))
        ? variables.uuidLists.join(' or ') + " has an item which is not a GPU's UUID. Copy it from nvidia-smi -L."
      : ''
  - name: problems
    expression: (variables.hamiProblems + [variables.kaiProblem, variables.otherProblem]).filter(text, text != '')
{{- end -}}

{{- if and .Values.admissionPolicy.convert (eq .Values.mode "node") }}
{{- $version := "" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}{{ $version = . }}{{ end }}
{{- end }}
{{- if not $version }}
{{- fail "admissionPolicy.convert needs the MutatingAdmissionPolicy API, which this cluster does not serve. Turn the API on as docs/converting.md says, or set admissionPolicy.convert=false and use 'nearfit convert'. With 'helm template', add --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy, with your cluster's version of that API." }}
{{- end }}
{{- $name := print (include "nearfit.name" .) "-convert" }}
{{- $scheduler := "default-scheduler" }}
{{- if .Values.scheduler.enabled }}
{{- $scheduler = include "nearfit.text" (index .Values.scheduler.config "scheduler-name") | default "nearfit" | nospace | splitList "," | compact | first }}
{{- end }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
spec:
  # A webhook may add a container or an annotation after the first pass.
  reinvocationPolicy: IfNeeded
  {{- include "nearfit.convert.rule" . | nindent 2 }}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        # The API server copies the new limits to the requests.
        expression: >-
          size(variables.problems) > 0 ? [] :
          variables.asks.filter(a, size(a.container.limits) == 0)
            .map(a, JSONPatch{op: 'add', path: a.container.path + 'limits', value: {}})
          {{- range $section := list "limits" "requests" }}
          {{- range list "gpu" "gpumem" "gpumem-percentage" "gpucores" "priority" }}
          + variables.asks.filter(a, 'nvidia.com/{{ . }}' in a.container.{{ $section }}{{ if eq . "gpu" }} && a.slice{{ end }})
            .map(a, JSONPatch{op: 'remove', path: a.container.path + '{{ $section }}/nvidia.com~1{{ . }}'})
          {{- end }}
          {{- end }}
          {{- range list "nvidia.com/gpu" "nearfit.io/gpu-count" "nearfit.io/gpu-memory-gib" "nearfit.io/gpu-percent" }}
          + variables.asks.filter(a, a['{{ . }}'] > 0)
            .map(a, JSONPatch{op: 'add', path: a.container.path + 'limits/{{ replace "/" "~1" . }}', value: string(a['{{ . }}'])})
          {{- end }}
          + (variables.kaiKeys + variables.uuidLists
            + ['gpu-fraction-container-name'].filter(key, size(variables.kaiKeys) > 0 && key in variables.annotations)
            + ['hami.io/gpu-scheduler-policy'].filter(key, variables.gpuPolicy != '')
          ).map(key, JSONPatch{op: 'remove', path: '/metadata/annotations/' + key.replace('/', '~1')})
          + [variables.uuidText].filter(text, text != '')
            .map(text, JSONPatch{op: 'add', path: '/metadata/annotations/nearfit.io~1gpu-uuid', value: text})
          + [variables.gpuPolicy].filter(text, text != '')
            .map(text, JSONPatch{op: 'add', path: '/metadata/annotations/nearfit.io~1gpu-policy', value: text})
          + ['hami-scheduler', 'kai-scheduler'].filter(name, name == object.spec.?schedulerName.orValue(''))
            .map(name, JSONPatch{op: 'add', path: '/spec/schedulerName', value: {{ quote $scheduler }}})
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
---
# A mutating policy has no way to say why it left a pod alone, so this policy refuses what that one left.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "nearfit.labels" . | nindent 4 }}
spec:
  {{- include "nearfit.convert.rule" . | nindent 2 }}
  validations:
    - expression: size(variables.problems) == 0
      messageExpression: string(variables.problems[0])
    - expression: size(variables.problems) > 0 || size(variables.asks) + size(variables.uuidLists) == 0
      message: >-
        HAMi's or KAI's request was not converted. If nearfit was installed just now, try again. Otherwise check that
        the API server has the feature gate MutatingAdmissionPolicy, and that no webhook adds the request afterwards.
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
