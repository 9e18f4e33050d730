apiVersion: v2
name: train-exporter
description: Scraping, alerts and dashboards for PyTorch jobs that run train-exporter. Needs the Prometheus Operator.
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [pytorch, prometheus, grafana, training]
