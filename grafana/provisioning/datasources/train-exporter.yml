apiVersion: 1
datasources:
  - name: Prometheus
    uid: train-exporter-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s # the scrape interval, from which Grafana derives the window of each rate
