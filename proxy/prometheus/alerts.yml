# Alerts for bartizan-proxy. Name this file in Prometheus's `rule_files`.
# The first two expect the scrape job to be called `bartizan`.
groups:
  - name: bartizan
    rules:
      - alert: BartizanProxyDown
        expr: up{job="bartizan"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape the proxy at {{ $labels.instance }}
          description: If the proxy has stopped, its gates are shut. If it runs, check the token of the scrape.

      - alert: BartizanProxyAbsent
        expr: absent(up{job="bartizan"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Prometheus has no proxy to scrape
          description: No scrape job is called bartizan, or it has no target.

      - alert: BartizanStorageFailing
        expr: bartizan_storage_failing == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot write its database
          description: No gate will open until it can. `bartizan-proxy status` gives the cause.

      - alert: BartizanGateFailing
        expr: bartizan_gate_failing == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The kernel gate at {{ $labels.instance }} is in trouble
          description: "`bartizan-proxy status` gives the cause."

      - alert: BartizanVacantPorts
        expr: bartizan_vacant_ports > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: The proxy at {{ $labels.instance }} keeps ports shut that no device has
          description: Give each to a device, or run `bartizan-proxy free PORT`.

      - alert: BartizanWebhookFailing
        expr: bartizan_webhook_failing == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The webhook of {{ $labels.instance }} does not take its events
          description: The proxy keeps trying, until the events are pruned from its log.

      - alert: BartizanWebhookLostEvents
        expr: increase(bartizan_webhook_failures_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: The webhook of {{ $labels.instance }} has missed events
          description: They were pruned from the log before they could be posted.

      - alert: BartizanDeviceQuarantined
        expr: bartizan_device_state{state="quarantined"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.device }} is in quarantine"
          description: "`bartizan-proxy report {{ $labels.device }}` says why."

      - alert: BartizanDeviceDisabled
        expr: bartizan_device_state{state="disabled"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The proxy cannot use the entry of {{ $labels.device }}
          description: "`bartizan-proxy status {{ $labels.device }}` says what is wrong with it."

      # Without the state, so that a device which goes from one to the other keeps its alert.
      - alert: BartizanDeviceNotAdmitted
        expr: max without (state) (bartizan_device_state{state=~"unreachable|waiting"}) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} has been unreachable or waiting for 10 minutes"
          description: "`bartizan-proxy report {{ $labels.device }}` says what to check."

      - alert: BartizanPortUnguarded
        expr: bartizan_port_guarded == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The traffic of {{ $labels.device }} can get past its gate
          description: "`bartizan-proxy status {{ $labels.device }}` says what is wrong with its port."

      - alert: BartizanPortProblem
        expr: bartizan_port_problem == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The port of {{ $labels.device }} is not as it should be
          description: "`bartizan-proxy status {{ $labels.device }}` says what is wrong with it."

      - alert: BartizanGateFlapping
        expr: increase(bartizan_gate_openings_total[30m]) > 5
        labels:
          severity: warning
        annotations:
          summary: The gate of {{ $labels.device }} keeps shutting and opening
          description: Its link may be too slow for its `timeout`, or it may keep rebooting.
