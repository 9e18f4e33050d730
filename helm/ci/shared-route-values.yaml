# Jobs in any namespace, with an Alertmanager whose configs see every alert, and no Grafana.
alertmanagerConfig:
  enabled: true
  matcherStrategy: None
  pager:
    pagerdutyConfigs:
      - routingKey: {name: pagerduty, key: routing-key}
        description: "{{ .CommonAnnotations.description }}"
  warnings:
    slackConfigs:
      - apiURL: {name: slack, key: url}
        text: "{{ .CommonAnnotations.description }}"
dashboards:
  enabled: false
