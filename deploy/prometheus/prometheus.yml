# Scrapes a Geminga cluster. docs/monitoring.md explains the series and the alerts.

global:
  scrape_interval: 15s
  scrape_timeout: 10s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # GemingaNodeDown looks for this name.
  - job_name: geminga
    static_configs:
      # The HTTP port of every node, whatever its roles.
      - targets: ["node1:8080", "node2:8080", "node3:8080"]

    # With authentication: a token for a role in auth.metrics_roles.
    # authorization:
    #   credentials_file: /etc/prometheus/geminga.token

    # With TLS, on the HTTPS port:
    # scheme: https
    # tls_config:
    #   ca_file: /etc/prometheus/geminga-ca.pem
