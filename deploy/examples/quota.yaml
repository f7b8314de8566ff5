# A GPU quota for one namespace. docs/quotas.md explains each part. Use both commands:
#
#   kubectl label namespace team-a gpu-quota=enforced
#   kubectl apply -n team-a -f deploy/examples/quota.yaml
#
# Change the numbers as you need, but keep every key: a resource that is left out is unlimited.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu
spec:
  hard:
    requests.nearfit.io/gpu-memory-gib: 80
    # A percent alone takes that share of a GPU's memory too, and 100 percent takes the whole GPU.
    requests.nearfit.io/gpu-percent: 100
    requests.nvidia.com/gpu: 0
    requests.nearfit.io/numa-memory-gib: 128
---
# A quota counts only the largest init container, but a pod keeps the slices of all its containers until it
# ends, and they can be on different GPUs. The quota counts sidecars in full, so they may have slices.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-quota
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - expression: >-
        object.spec.?initContainers.orValue([]).all(c,
          c.?restartPolicy.orValue('') == 'Always'
          || ['nearfit.io/gpu-memory-gib', 'nearfit.io/gpu-percent'].all(name,
            !quantity(string(dyn(c).?resources.?limits[?name].orValue('0'))).isGreaterThan(quantity('0'))))
      message: >-
        an init container requests a GPU slice, which this namespace's quota cannot count.
        Move the request to a regular container or a sidecar.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-quota
spec:
  policyName: gpu-quota
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {gpu-quota: enforced}
