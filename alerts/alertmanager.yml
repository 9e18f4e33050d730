# One page for each job. Change the two URLs, or swap webhook_configs for pagerduty_configs, slack_configs and so on.
route:
  receiver: training-warnings
  group_by: [namespace, train_job, alertname]
  group_wait: 1m # time for a page to arrive and inhibit the warnings that come with it
  group_interval: 1m
  repeat_interval: 12h
  routes:
    - receiver: training-pager
      matchers: ['alertname =~ "Training.+"', 'severity = "critical"']
      group_wait: 5s # a group is a single alert, so there is nothing to wait for
      repeat_interval: 4h
    - receiver: training-warnings
      matchers: ['alertname = "TrainingNearLimit"']
      group_wait: 5s # the job may have less than a minute left, and no page comes with this warning

inhibit_rules:
  # Nothing inhibits TrainingStalled: a GPU fault that the job survived must not hide a later stall.
  - source_matchers: ['alertname = "TrainingStalled"']
    target_matchers: ['alertname =~ "Training.+"', 'alertname != "TrainingStalled"']
    equal: [namespace, train_job]
  # A disk that fills does not follow from a divergence, and will still be full after the restart.
  - source_matchers: ['alertname = "TrainingDiverged"']
    target_matchers: ['alertname =~ "TrainingStepRateZero|TrainingSlow"']
    equal: [namespace, train_job]
  # TrainingDiverged and TrainingGpuFault both page: one says which checkpoint to avoid, and the other which hardware.
  - source_matchers: ['alertname = "TrainingGpuFault"']
    target_matchers: ['alertname =~ "Training.+"', 'severity = "warning"']
    equal: [namespace, train_job]
  - source_matchers: ['alertname = "TrainingGpuThrottled"']
    target_matchers: ['alertname = "TrainingSlow"']
    equal: [namespace, train_job]

receivers:
  - name: training-pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
        send_resolved: true
  - name: training-warnings
    webhook_configs:
      - url: http://127.0.0.1:5001/warnings
        send_resolved: true
