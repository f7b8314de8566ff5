groups:
  - name: nearfit
    rules:
      - alert: NearfitGpuMemoryOverrun
        expr: nearfit_container_gpu_memory_overrun == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is over its memory on GPU {{ $labels.gpu }}"
          description: Its neighbours may run out of memory. Raise its nearfit.io/gpu-memory-gib, or make it use less.

      # By pod, so that an init container that has finished does not count as idle.
      # A pod whose use is not measured, or may be out of sight, is not known to be idle.
      - alert: NearfitIdleBooking
        expr: |
          sum by (instance, namespace, pod) (rate(nearfit_container_gpu_busy_seconds_total[10m]))
            < 0.05 * sum by (instance, namespace, pod) (rate(nearfit_container_gpu_assigned_seconds_total[10m]))
          unless on (instance, namespace, pod)
            (nearfit_container_gpu_assigned_seconds_total unless nearfit_container_gpu_busy_seconds_total)
          unless on (instance) min_over_time(nearfit_gpu_processes_unresolved[10m]) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has used under 5% of its GPU allocation for an hour"
          description: Stop it, or give it a smaller slice.

      - alert: NearfitGpuUnhealthy
        expr: nearfit_gpu_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} is unhealthy
          description: Run 'nearfit top' on the node for the reason.

      # It waits, because a new node's GPUs are all missing while its driver is installed.
      - alert: NearfitGpuMissing
        expr: nearfit_gpus_missing > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The driver on {{ $labels.instance }} lacks {{ $value }} of the GPUs on the PCI bus
          description: Run 'nearfit doctor' on the node, and look for NVRM errors in the kernel's log.

      - alert: NearfitStaleSamples
        expr: nearfit_gpu_sample_age_seconds > 60 or nearfit_gpu_samples_total == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The driver does not answer for GPU {{ $labels.gpu }} on {{ $labels.instance }}
          description: Its use is not being measured or charged. Look for Xid errors in the kernel's log.

      - alert: NearfitMemoryOffItsNode
        expr: |
          sum by (instance, namespace, pod) (
            nearfit_pod_numa_memory_used_bytes
              unless on (pod_uid, numa) nearfit_pod_numa_memory_assigned_bytes
          )
            > 0.1 * sum by (instance, namespace, pod) (nearfit_pod_numa_memory_assigned_bytes)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has memory away from its NUMA node"
          description: It may have been written before the pin, by an init container. 'nearfit status' shows a pin that failed.

      - alert: NearfitAttributionBlind
        expr: nearfit_gpu_processes_unresolved > 0 or nearfit_gpu_processes_reliable == 0 or nearfit_source_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: nearfit on {{ $labels.instance }} cannot tell who uses its GPUs
          description: Check that it has the host's PID namespace and directories, and read its log.

      - alert: NearfitNoKubelet
        expr: max by (instance) (nearfit_kubelet_watchers == bool 0) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No kubelet watches nearfit on {{ $labels.instance }}
          description: New pods cannot get its GPUs. Run 'nearfit doctor' there.

      - alert: NearfitCheckpointFailing
        expr: rate(nearfit_checkpoint_writes_total{result="error"}[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: nearfit on {{ $labels.instance }} cannot write its checkpoint
          description: Nothing is allocated or released. Check that its state directory is writable and has room.

  # Each Ray object's part of the node exporter's figures. Never sum across kinds: a job includes its cluster.
  - name: nearfit-ray
    rules:
      - record: nearfit_ray:gpu_memory_used_bytes:sum
        expr: |
          sum by (namespace, kind, name, uid) (
            max by (namespace, kind, name, uid, pod_uid) (nearfit_ray_pod_share_ratio)
              * on (pod_uid) group_left ()
            sum by (pod_uid) (nearfit_container_gpu_memory_used_bytes)
          )

      - record: nearfit_ray:gpu_busy_seconds:irate
        expr: |
          sum by (namespace, kind, name, uid) (
            max by (namespace, kind, name, uid, pod_uid) (nearfit_ray_pod_share_ratio)
              * on (pod_uid) group_left ()
            sum by (pod_uid) (irate(nearfit_container_gpu_busy_seconds_total[5m]) and nearfit_container_gpu_busy_seconds_total)
          )

      - record: nearfit_ray:gpu_energy_joules:irate
        expr: |
          sum by (namespace, kind, name, uid) (
            max by (namespace, kind, name, uid, pod_uid) (nearfit_ray_pod_share_ratio)
              * on (pod_uid) group_left ()
            sum by (pod_uid) (irate(nearfit_container_gpu_energy_joules_total[5m]) and nearfit_container_gpu_energy_joules_total)
          )

      # Only the allocated time in which use was measured, so that efficiency compares like with like.
      - record: nearfit_ray:gpu_measured_seconds:irate
        expr: |
          sum by (namespace, kind, name, uid) (
            max by (namespace, kind, name, uid, pod_uid) (nearfit_ray_pod_share_ratio)
              * on (pod_uid) group_left ()
            sum by (pod_uid) (
              irate(nearfit_container_gpu_assigned_seconds_total[5m]) and nearfit_container_gpu_busy_seconds_total
            )
          )

      # Each total adds to its own last value, so it outlasts the pods, and a share may change as borrowers come and go.
      # It goes with its object, but not while the exporter, which always has that last series, is down.
      - record: nearfit_ray:gpu_busy_seconds:total
        expr: |
          (
            nearfit_ray:gpu_busy_seconds:total
              + nearfit_ray:gpu_busy_seconds:irate * (time() - timestamp(nearfit_ray:gpu_busy_seconds:total))
            or nearfit_ray:gpu_busy_seconds:total or 0 * nearfit_ray:gpu_busy_seconds:irate
          ) and on (uid) last_over_time(nearfit_ray_info[5m])
          or nearfit_ray:gpu_busy_seconds:total unless on () nearfit_ray_unreadable_objects

      - record: nearfit_ray:gpu_energy_joules:total
        expr: |
          (
            nearfit_ray:gpu_energy_joules:total
              + nearfit_ray:gpu_energy_joules:irate * (time() - timestamp(nearfit_ray:gpu_energy_joules:total))
            or nearfit_ray:gpu_energy_joules:total or 0 * nearfit_ray:gpu_energy_joules:irate
          ) and on (uid) last_over_time(nearfit_ray_info[5m])
          or nearfit_ray:gpu_energy_joules:total unless on () nearfit_ray_unreadable_objects

      - record: nearfit_ray:gpu_measured_seconds:total
        expr: |
          (
            nearfit_ray:gpu_measured_seconds:total
              + nearfit_ray:gpu_measured_seconds:irate * (time() - timestamp(nearfit_ray:gpu_measured_seconds:total))
            or nearfit_ray:gpu_measured_seconds:total or 0 * nearfit_ray:gpu_measured_seconds:irate
          ) and on (uid) last_over_time(nearfit_ray_info[5m])
          or nearfit_ray:gpu_measured_seconds:total unless on () nearfit_ray_unreadable_objects

      - record: nearfit_ray:gpu_efficiency:ratio
        expr: nearfit_ray:gpu_busy_seconds:total / (nearfit_ray:gpu_measured_seconds:total > 0)
