# For `promtool test rules`. Each alert fires for its fault, and not for the healthy series beside it.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="bartizan",instance="gate"}
        values: 0x100
      - series: up{job="bartizan",instance="other"}
        values: 1x100
    alert_rule_test:
      - alertname: BartizanProxyDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gate, job: bartizan}
            exp_annotations:
              summary: Prometheus cannot scrape the proxy at gate
              description: If the proxy has stopped, its gates are shut. If it runs, check the token of the scrape.

  - interval: 1m
    input_series:
      - series: up{job="other"}
        values: 1x100
    alert_rule_test:
      - alertname: BartizanProxyAbsent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: bartizan}
            exp_annotations:
              summary: Prometheus has no proxy to scrape
              description: No scrape job is called bartizan, or it has no target.

  - interval: 1m
    input_series:
      - series: bartizan_storage_failing{instance="gate"}
        values: 1x100
      - series: bartizan_storage_failing{instance="other"}
        values: 0x100
    alert_rule_test:
      - alertname: BartizanStorageFailing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gate}
            exp_annotations:
              summary: The proxy at gate cannot write its database
              description: No gate will open until it can. `bartizan-proxy status` gives the cause.

  - interval: 1m
    input_series:
      - series: bartizan_gate_failing{instance="gate"}
        values: 1x100
      - series: bartizan_gate_failing{instance="other"}
        values: 0x100
    alert_rule_test:
      - alertname: BartizanGateFailing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gate}
            exp_annotations:
              summary: The kernel gate at gate is in trouble
              description: "`bartizan-proxy status` gives the cause."

  - interval: 1m
    input_series:
      - series: bartizan_vacant_ports{instance="gate"}
        values: 2x100
      - series: bartizan_vacant_ports{instance="other"}
        values: 0x100
    alert_rule_test:
      - alertname: BartizanVacantPorts
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: info, instance: gate}
            exp_annotations:
              summary: The proxy at gate keeps ports shut that no device has
              description: Give each to a device, or run `bartizan-proxy free PORT`.

  - interval: 1m
    input_series:
      - series: bartizan_webhook_failing{instance="gate"}
        values: 1x100
      - series: bartizan_webhook_failing{instance="other"}
        values: 0x100
    alert_rule_test:
      - alertname: BartizanWebhookFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gate}
            exp_annotations:
              summary: The webhook of gate does not take its events
              description: The proxy keeps trying, until the events are pruned from its log.

  - interval: 1m
    input_series:
      - series: bartizan_webhook_failures_total{instance="gate"}
        values: 0 0 3x100
      - series: bartizan_webhook_failures_total{instance="other"}
        values: 3x100
    alert_rule_test:
      - alertname: BartizanWebhookLostEvents
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gate}
            exp_annotations:
              summary: The webhook of gate has missed events
              description: They were pruned from the log before they could be posted.

  - interval: 1m
    input_series:
      - series: bartizan_device_state{instance="gate",device="pump",state="quarantined"}
        values: 1x100
      - series: bartizan_device_state{instance="gate",device="fan",state="admitted"}
        values: 1x100
    alert_rule_test:
      - alertname: BartizanDeviceQuarantined
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gate, state: quarantined, device: pump}
            exp_annotations:
              summary: pump is in quarantine
              description: "`bartizan-proxy report pump` says why."

  - interval: 1m
    input_series:
      - series: bartizan_device_state{instance="gate",device="pump",state="disabled"}
        values: 1x100
      - series: bartizan_device_state{instance="gate",device="fan",state="admitted"}
        values: 1x100
    alert_rule_test:
      - alertname: BartizanDeviceDisabled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gate, state: disabled, device: pump}
            exp_annotations:
              summary: The proxy cannot use the entry of pump
              description: "`bartizan-proxy status pump` says what is wrong with it."

  - interval: 1m
    input_series:
      - series: bartizan_device_state{instance="gate",device="pump",state="unreachable"}
        values: 1x4 stale
      - series: bartizan_device_state{instance="gate",device="pump",state="waiting"}
        values: _x5 1x10
      - series: bartizan_device_state{instance="gate",device="fan",state="waiting"}
        values: 1x4 stale
    alert_rule_test:
      - alertname: BartizanDeviceNotAdmitted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gate, device: pump}
            exp_annotations:
              summary: pump has been unreachable or waiting for 10 minutes
              description: "`bartizan-proxy report pump` says what to check."

  - interval: 1m
    input_series:
      - series: bartizan_port_guarded{instance="gate",device="pump"}
        values: 0x100
      - series: bartizan_port_guarded{instance="gate",device="fan"}
        values: 1x100
    alert_rule_test:
      - alertname: BartizanPortUnguarded
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: gate, device: pump}
            exp_annotations:
              summary: The traffic of pump can get past its gate
              description: "`bartizan-proxy status pump` says what is wrong with its port."

  - interval: 1m
    input_series:
      - series: bartizan_port_problem{instance="gate",device="pump"}
        values: 1x100
      - series: bartizan_port_problem{instance="gate",device="fan"}
        values: 0x100
    alert_rule_test:
      - alertname: BartizanPortProblem
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gate, device: pump}
            exp_annotations:
              summary: The port of pump is not as it should be
              description: "`bartizan-proxy status pump` says what is wrong with it."

  - interval: 1m
    input_series:
      - series: bartizan_gate_openings_total{instance="gate",device="pump"}
        values: 0+1x100
      - series: bartizan_gate_openings_total{instance="gate",device="fan"}
        values: 7 7 0 1x100
    alert_rule_test:
      - alertname: BartizanGateFlapping
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gate, device: pump}
            exp_annotations:
              summary: The gate of pump keeps shutting and opening
              description: Its link may be too slow for its `timeout`, or it may keep rebooting.
