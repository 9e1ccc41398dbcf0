# Run with `promtool test rules alerts.test.yml`. In each case `sick` must raise the alerts, and
# `well`, which comes close, must not.

rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a cluster's faults, and those that pass by themselves
    interval: 1m
    input_series:
      - {series: 'up{job="geminga", instance="sick"}', values: 1 0x30}
      - {series: 'up{job="geminga", instance="well"}', values: 1x24 0 1x5}
      - {series: 'up{job="other", instance="well"}', values: 0x30}
      - {series: 'geminga_metadata_up{instance="sick"}', values: 0x30}
      - {series: 'geminga_metadata_up{instance="well"}', values: 1x24 0 1x5}
      - {series: 'geminga_bookies{cluster="sick", instance="a", state="down"}', values: 1x30}
      - {series: 'geminga_bookies{cluster="sick", instance="b", state="down"}', values: 1x30}
      - {series: 'geminga_bookies{cluster="well", state="down"}', values: 0x23 1 1 0x5}
      - {series: 'geminga_bookies{cluster="well", state="read-only"}', values: 1x30}
      - {series: 'geminga_under_replicated_ledgers{cluster="sick", instance="a"}', values: 7x30}
      - {series: 'geminga_under_replicated_ledgers{cluster="sick", instance="b"}', values: 5x30}
      - {series: 'geminga_under_replicated_ledgers{cluster="well"}', values: 0x9 7x15 0x5}
      - {series: 'geminga_deletion_suspended{cluster="sick", instance="a"}', values: 1x30}
      - {series: 'geminga_deletion_suspended{cluster="well", instance="a"}', values: 1x15 0x15}
    promql_expr_test:
      - expr: &firing count by (alertname, cluster, instance, tenant) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="GemingaNodeDown", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaMetadataUnavailable", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaBookieDown", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaLedgersUnderReplicated", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaDeletionSuspended", cluster="sick"}', value: 1}
    alert_rule_test:
      - alertname: GemingaLedgersUnderReplicated
        eval_time: 25m
        exp_alerts:
          - exp_labels: {cluster: sick, severity: critical}
            exp_annotations:
              summary: "Ledgers of sick that lack a copy: 7"
              description: Bring the missing bookie back, or add one for repair to copy to.

  - name: the coord role's group
    interval: 1m
    input_series:
      - {series: 'geminga_metadata_leases_lost_total{instance="sick"}', values: 0x20 1x10}
      - {series: 'geminga_metadata_leases_lost_total{instance="well"}', values: 0x10 1x20}
      - {series: 'geminga_coord_voters{cluster="sick", instance="a"}', values: 2x30}
      - {series: 'geminga_coord_voters{cluster="sick", instance="b"}', values: 2x30}
      - {series: 'geminga_coord_is_voter{cluster="sick", instance="a"}', values: 1x30}
      - {series: 'geminga_coord_is_voter{cluster="sick", instance="b"}', values: 0x30}
      - {series: 'geminga_coord_has_leader{cluster="sick", instance="a"}', values: 1x30}
      - {series: 'geminga_coord_has_leader{cluster="sick", instance="b"}', values: 1x30}
      - {series: 'geminga_coord_voters{cluster="well", instance="a"}', values: 2x30}
      - {series: 'geminga_coord_voters{cluster="well", instance="b"}', values: 2x30}
      - {series: 'geminga_coord_voters{cluster="well", instance="removed"}', values: 3x30}
      - {series: 'geminga_coord_is_voter{cluster="well", instance="a"}', values: 1x30}
      - {series: 'geminga_coord_is_voter{cluster="well", instance="b"}', values: 1x30}
      - {series: 'geminga_coord_is_voter{cluster="well", instance="removed"}', values: 1x30}
      - {series: 'geminga_coord_has_leader{cluster="well", instance="a"}', values: 1x30}
      - {series: 'geminga_coord_has_leader{cluster="well", instance="b"}', values: 1x23 0 0 1x5}
      - {series: 'geminga_coord_has_leader{cluster="well", instance="removed"}', values: 0x30}
      - {series: 'geminga_coord_member_lag_entries{cluster="sick", address="b"}', values: 1001x30}
      - {series: 'geminga_coord_member_lag_entries{cluster="well", address="b"}', values: 0x19 9000x10}
      - {series: 'geminga_coord_leader_changes_total{cluster="sick"}', values: 1x14 2+1x15}
      - {series: 'geminga_coord_leader_changes_total{cluster="well"}', values: 1x14 2+1x4 6x10}
      - {series: 'geminga_coord_commit_seconds_bucket{instance="sick", le="0.262144"}', values: 0+95x30}
      - {series: 'geminga_coord_commit_seconds_bucket{instance="sick", le="0.524288"}', values: 0+100x30}
      - {series: 'geminga_coord_commit_seconds_bucket{instance="sick", le="+Inf"}', values: 0+100x30}
      - {series: 'geminga_coord_commit_seconds_bucket{instance="well", le="0.131072"}', values: 0+995x30}
      - {series: 'geminga_coord_commit_seconds_bucket{instance="well", le="0.524288"}', values: 0+1000x30}
      - {series: 'geminga_coord_commit_seconds_bucket{instance="well", le="+Inf"}', values: 0+1000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="GemingaLeaseLost", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaCoordVoterMissing", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaCoordMemberLagging", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaCoordLeaderUnstable", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaCoordCommitSlow", instance="sick"}', value: 1}

  - name: full and slow disks
    interval: 1m
    input_series:
      - {series: 'geminga_storage_capacity_bytes{instance="sick", directory="ledgers"}', values: 100x30}
      - {series: 'geminga_storage_free_bytes{instance="sick", directory="ledgers"}', values: 14x30}
      - {series: 'geminga_storage_capacity_bytes{instance="well", directory="ledgers"}', values: 100x30}
      - {series: 'geminga_storage_free_bytes{instance="well", directory="ledgers"}', values: 16x30}
      - {series: 'geminga_storage_full{instance="sick"}', values: 1x30}
      - {series: 'geminga_storage_full{instance="well"}', values: 0x30}
      - {series: 'geminga_journal_sync_seconds_bucket{instance="sick", le="0.032768"}', values: 0+95x30}
      - {series: 'geminga_journal_sync_seconds_bucket{instance="sick", le="0.065536"}', values: 0+100x30}
      - {series: 'geminga_journal_sync_seconds_bucket{instance="sick", le="+Inf"}', values: 0+100x30}
      - {series: 'geminga_journal_sync_seconds_bucket{instance="well", le="0.032768"}', values: 0+995x30}
      - {series: 'geminga_journal_sync_seconds_bucket{instance="well", le="0.065536"}', values: 0+1000x30}
      - {series: 'geminga_journal_sync_seconds_bucket{instance="well", le="+Inf"}', values: 0+1000x30}
      - {series: 'geminga_quorum_wait_seconds_bucket{instance="sick", le="0.131072"}', values: 0+95x30}
      - {series: 'geminga_quorum_wait_seconds_bucket{instance="sick", le="+Inf"}', values: 0+100x30}
      # An idle broker has no quantile.
      - {series: 'geminga_quorum_wait_seconds_bucket{instance="well", le="0.131072"}', values: 5x30}
      - {series: 'geminga_quorum_wait_seconds_bucket{instance="well", le="+Inf"}', values: 9x30}
      - {series: 'bookkeeper_server_ADD_ENTRY_count{instance="sick", success="false"}', values: 0+1x30}
      - {series: 'bookkeeper_server_ADD_ENTRY_count{instance="well", success="false"}', values: 0x21 900x8}
      - {series: 'bookkeeper_server_ADD_ENTRY_count{instance="well", success="true"}', values: 0+9x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="GemingaDiskFilling", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaDiskFull", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaJournalSyncSlow", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaQuorumWaitSlow", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaAddsFailing", instance="sick"}', value: 1}

  - name: shards and limits
    interval: 1m
    input_series:
      - {series: 'geminga_shard_up{instance="sick", shard="0"}', values: 0x30}
      - {series: 'geminga_shard_up{instance="well", shard="0"}', values: 1x24 0 1x5}
      - {series: 'geminga_shard_stalled_seconds_total{instance="sick", shard="0"}', values: 0+1x30}
      - {series: 'geminga_shard_stalled_seconds_total{instance="well", shard="0"}', values: 0+0.5x30}
      - {series: 'geminga_shard_busy_seconds_total{instance="sick", shard="0"}', values: 0+50x30}
      - {series: 'geminga_shard_busy_seconds_total{instance="well", shard="0"}', values: 0+45x30}
      - {series: 'geminga_shard_memory_limit_bytes{instance="sick", pool="main"}', values: 100x30}
      - {series: 'geminga_shard_memory_used_bytes{instance="sick", pool="main"}', values: 95x30}
      - {series: 'geminga_shard_memory_limit_bytes{instance="well", pool="main"}', values: 100x30}
      - {series: 'geminga_shard_memory_used_bytes{instance="well", pool="main"}', values: 85x30}
      - {series: 'geminga_connections_limit{instance="sick"}', values: 100x30}
      - {series: 'pulsar_active_connections{instance="sick"}', values: 95x30}
      - {series: 'geminga_connections_limit{instance="well"}', values: 100x30}
      - {series: 'pulsar_active_connections{instance="well"}', values: 85x30}
      - {series: 'geminga_node_info{instance="sick", roles="broker"}', values: 1x30}
      - {series: 'process_max_fds{instance="sick"}', values: 100x30}
      - {series: 'process_open_fds{instance="sick"}', values: 95x30}
      # Some other program.
      - {series: 'process_max_fds{instance="well"}', values: 100x30}
      - {series: 'process_open_fds{instance="well"}', values: 95x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="GemingaShardUnresponsive", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaShardStalling", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaShardSaturated", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaMemoryShort", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaConnectionsNearLimit", instance="sick"}', value: 1}
          - {labels: '{alertname="GemingaDescriptorsNearLimit", instance="sick"}', value: 1}

  - name: tiered storage
    interval: 1m
    input_series:
      - {series: 'geminga_namespace_offload_lag_seconds{cluster="sick"}', values: 3000+60x30}
      - {series: 'geminga_namespace_offload_lag_seconds{cluster="well"}', values: 0+60x30}
      - {series: 'geminga_offload_write_errors_total{instance="sick"}', values: 0x30}
      - {series: 'geminga_offload_read_errors_total{instance="sick"}', values: 0+1x30}
      - {series: 'geminga_offload_delete_errors_total{instance="sick"}', values: 0x30}
      - {series: 'geminga_offload_write_errors_total{instance="well"}', values: 0x26 1x3}
      - {series: 'geminga_offload_read_errors_total{instance="well"}', values: 0x30}
      - {series: 'geminga_offload_delete_errors_total{instance="well"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GemingaOffloadLagging", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaOffloadFailing", instance="sick"}', value: 1}

  - name: tenants, summed over brokers
    interval: 1m
    input_series:
      - {series: 'geminga_namespace_backlog_bytes{tenant="sick", instance="a"}', values: 6e8+1e6x60}
      - {series: 'geminga_namespace_backlog_bytes{tenant="sick", instance="b"}', values: 6e8+0x60}
      - {series: 'geminga_namespace_backlog_bytes{tenant="well", namespace="draining"}', values: 9e9-1e6x60}
      - {series: 'geminga_namespace_backlog_bytes{tenant="well", namespace="small"}', values: 0+1e6x60}
      - {series: 'geminga_namespace_backlog_evictions_total{tenant="sick"}', values: 0x55 1x4}
      - {series: 'geminga_namespace_backlog_evictions_total{tenant="well"}', values: 0x5 1x55}
      - {series: 'geminga_namespace_blocked_producers_total{tenant="sick"}', values: 0x55 1x4}
      - {series: 'geminga_namespace_blocked_producers_total{tenant="well"}', values: 0x5 1x55}
      - {series: 'geminga_namespace_publish_throttles_total{tenant="sick"}', values: 0+1x60}
      - {series: 'geminga_namespace_publish_throttles_total{tenant="well"}', values: 0x44 0+99x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GemingaBacklogGrowing", tenant="sick"}', value: 1}
          - {labels: '{alertname="GemingaBacklogEvicted", tenant="sick"}', value: 1}
          - {labels: '{alertname="GemingaProducersBlocked", tenant="sick"}', value: 1}
          - {labels: '{alertname="GemingaTenantThrottled", tenant="sick"}', value: 1}

  - name: links to other clusters
    interval: 1m
    input_series:
      - {series: 'pulsar_replication_disconnected_count{cluster="sick", topic="a"}', values: 1x30}
      - {series: 'pulsar_replication_disconnected_count{cluster="sick", topic="b"}', values: 1x30}
      - {series: 'pulsar_replication_disconnected_count{cluster="well"}', values: 0x21 1x3 0x5}
      - {series: 'pulsar_replication_delay_in_seconds{cluster="sick"}', values: 0+60x30}
      - {series: 'pulsar_replication_delay_in_seconds{cluster="well", topic="a"}', values: 200x30}
      - {series: 'pulsar_replication_delay_in_seconds{cluster="well", topic="b"}', values: 200x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="GemingaReplicationFailing", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaReplicationLagging", cluster="sick"}', value: 1}

  - name: transactions, of which a busy broker always has some open and some ending
    interval: 1m
    input_series:
      - {series: 'geminga_transactions_oldest_seconds{cluster="sick", status="open"}', values: 0+60x30}
      - {series: 'geminga_transactions_oldest_seconds{cluster="sick", status="ending"}', values: 0+60x30}
      - {series: 'geminga_transactions_oldest_seconds{cluster="well", status="open"}', values: 600x30}
      - {series: 'geminga_transactions_oldest_seconds{cluster="well", status="ending"}', values: 1x23 600x1 1x5}
      - {series: 'geminga_namespace_transaction_overdue_seconds{cluster="sick"}', values: 0+60x30}
      - {series: 'geminga_namespace_transaction_overdue_seconds{cluster="well"}', values: 0x23 600x1 0x5}
      - {series: 'geminga_transaction_coordinator_failures_total{cluster="sick", coordinator_id="3"}', values: 0+4x30}
      - {series: 'geminga_transaction_coordinator_failures_total{cluster="well", coordinator_id="3"}', values: 0x22 2x7}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="GemingaTransactionOpenForLong", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaTransactionCoordinatorFailing", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaTransactionOverdue", cluster="sick"}', value: 1}
          - {labels: '{alertname="GemingaTransactionNotEnding", cluster="sick"}', value: 1}
