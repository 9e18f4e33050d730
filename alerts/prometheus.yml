# An example for one machine or a Slurm cluster: prometheus --config.file=alerts/prometheus.yml
global:
  scrape_interval: 15s # the rules need 30s or less
  scrape_timeout: 10s
  evaluation_interval: 15s

rule_files: ["*.rules.yml"]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: train-exporter
    # List every node. The rules never read `up`, so a node with no job is harmless.
    static_configs:
      - targets: ["127.0.0.1:10520"]
    # Where jobs share nodes, run them with --discovery-dir and use this instead.
    # file_sd_configs:
    #   - files: ["/shared/train-exporter/*.json"]
    #     refresh_interval: 15s # inotify misses other hosts' writes on NFS and Lustre

  - job_name: prometheus # for TrainingAlertsLate
    static_configs:
      - targets: ["127.0.0.1:9090"]
