apiVersion: 1
providers:
  - name: train-exporter
    folder: Training
    type: file
    options:
      path: /etc/grafana/train-exporter # a copy of grafana/dashboards/
