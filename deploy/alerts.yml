# Prometheus alert rules for a job named lockstep that scrapes `lockstep run --listen` or `lockstep doctor --watch --listen`.
groups:
  - name: lockstep
    rules:
      - alert: LockstepDown
        expr: up{job="lockstep"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Lockstep on {{ $labels.instance }} is not running, so its slot keeps WAL. lockstep status says why."
      - alert: LockstepCriticalFinding
        expr: lockstep_findings{severity="critical"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Replication at {{ $labels.instance }} has a critical finding. The dashboard has its fix."
      - alert: LockstepWALBudgetLow
        expr: lockstep_wal_retained_bytes / lockstep_wal_budget_bytes > 0.7
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} has used {{ $value | humanizePercentage }} of its WAL budget on {{ $labels.source }}."
      - alert: LockstepLagging
        expr: lockstep_lag_seconds > 300 and on (instance) lockstep_ready == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} is {{ $value | humanizeDuration }} behind."
      - alert: LockstepCopiedAgain
        expr: increase(lockstep_recopies_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Lockstep on {{ $labels.instance }} had to reconcile a table. lockstep status gives the reason."
      - alert: LockstepSequencesBehind
        expr: lockstep_sequences_behind > 0 and lockstep_ready == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sequences would repeat values if the target took writes now."
