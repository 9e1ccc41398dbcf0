# Alerts for Geminga. They work at every metrics.level. The thresholds suit SSDs on one network.

groups:
  - name: geminga-cluster
    rules:
      - alert: GemingaNodeDown
        expr: up{job="geminga"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: It is down, still starting, or refuses the scraper's credentials.

      - alert: GemingaMetadataUnavailable
        expr: geminga_metadata_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the metadata store"
          description: No topic can load and no ledger can open. Run `geminga admin coord status`, or check etcd or ZooKeeper.

      - alert: GemingaLeaseLost
        expr: increase(geminga_metadata_leases_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was taken for dead while it ran"
          description: It was paused or cut off for longer than cluster.lease_seconds, and its topics may have moved.

      - alert: GemingaBookieDown
        expr: max by (cluster, state) (geminga_bookies{state=~"down|limbo"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Bookies of {{ $labels.cluster }} in the state {{ $labels.state }}: {{ $value }}"
          description: "`geminga admin bookies list` names them."

      # Repair waits five minutes for a bookie to return, and counting can lag by ten.
      - alert: GemingaLedgersUnderReplicated
        expr: max by (cluster) (geminga_under_replicated_ledgers) > 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: "Ledgers of {{ $labels.cluster }} that lack a copy: {{ $value }}"
          description: Bring the missing bookie back, or add one for repair to copy to.

      - alert: GemingaDeletionSuspended
        expr: max by (cluster) (geminga_deletion_suspended) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} was restored from a backup, and deletes nothing"
          description: Its disks only fill. See `geminga metadata status`, and then run `geminga metadata finish`.

  # Every node with the coord role must be scraped, or it counts as missing.
  - name: geminga-coord
    rules:
      - alert: GemingaCoordVoterMissing
        expr: |
          max by (cluster) (geminga_coord_voters * geminga_coord_has_leader)
            - sum by (cluster) (geminga_coord_is_voter * geminga_coord_has_leader) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Voters that the metadata store of {{ $labels.cluster }} lacks: {{ $value }}"
          description: "`geminga admin coord status` names them, and says how many more may fail."

      - alert: GemingaCoordMemberLagging
        expr: max by (cluster, address) (geminga_coord_member_lag_entries) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} is {{ $value }} changes of metadata behind"
          description: It is down, or its disk or its network cannot keep up.

      # A rolling restart of five members moves the leader up to five times.
      - alert: GemingaCoordLeaderUnstable
        expr: max by (cluster) (increase(geminga_coord_leader_changes_total[15m])) > 6
        labels: {severity: warning}
        annotations:
          summary: "The metadata store of {{ $labels.cluster }} keeps changing its leader"
          description: Look for a member that is starved of processor time, has a slow disk, or loses packets.

      - alert: GemingaCoordCommitSlow
        expr: histogram_quantile(0.99, rate(geminga_coord_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Changes of metadata on {{ $labels.instance }} take {{ $value | humanizeDuration }} at p99"
          description: Topics load and ledgers roll over slowly. Put the members' --data-dir on a quicker or quieter device.

  - name: geminga-storage
    rules:
      - alert: GemingaDiskFilling
        expr: geminga_storage_free_bytes / geminga_storage_capacity_bytes < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} free for its {{ $labels.directory }}"
          description: Look for a tenant with a large backlog or a long retention, or add a bookie.

      - alert: GemingaDiskFull
        expr: geminga_storage_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no room for messages"
          description: Producers are refused once too few bookies have room. Consuming frees space.

      - alert: GemingaJournalSyncSlow
        expr: histogram_quantile(0.99, rate(geminga_journal_sync_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Journal writes on {{ $labels.instance }} take {{ $value | humanizeDuration }} at p99"
          description: The device is overloaded, throttled or failing.

      - alert: GemingaQuorumWaitSlow
        expr: histogram_quantile(0.99, rate(geminga_quorum_wait_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} waits {{ $value | humanizeDuration }} for bookies at p99"
          description: If no journal is slow, look at the network and at the bookies' shards.

      - alert: GemingaAddsFailing
        expr: rate(bookkeeper_server_ADD_ENTRY_count{success="false"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing entries"
          description: A failover causes a few. A steady rate means a full disk, or topics that keep moving.

      - alert: GemingaOffloadLagging
        expr: max by (cluster, namespace) (geminga_namespace_offload_lag_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "Offloading in {{ $labels.namespace }} has been behind for {{ $value | humanizeDuration }}"
          description: The bookies fill meanwhile. `geminga admin topics offload-status` gives the last error.

      - alert: GemingaOffloadFailing
        expr: |
          sum by (cluster, instance) (
            rate(geminga_offload_write_errors_total[5m])
            + rate(geminga_offload_read_errors_total[5m])
            + rate(geminga_offload_delete_errors_total[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to use its object store"
          description: Consumers of offloaded ledgers may be waiting. The broker's log has the cause.

  - name: geminga-nodes
    rules:
      - alert: GemingaShardUnresponsive
        expr: geminga_shard_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} does not answer"
          description: Its topics are not being served. Keep the log, and restart the node.

      - alert: GemingaShardStalling
        expr: rate(geminga_shard_stalled_seconds_total[5m]) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is stalled {{ $value | humanizePercentage }} of the time"
          description: Most often another program has its core, or the container's CPU quota is too low.

      - alert: GemingaShardSaturated
        expr: rate(geminga_shard_busy_seconds_total[5m]) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is busy {{ $value | humanizePercentage }} of the time"
          description: Give its busiest topic more partitions, or add cores or brokers.

      - alert: GemingaMemoryShort
        expr: geminga_shard_memory_used_bytes / geminga_shard_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} has nearly spent its memory budget"
          description: At the limit it slows producers down. Raise --memory.

      - alert: GemingaConnectionsNearLimit
        expr: pulsar_active_connections / geminga_connections_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of the connections that it allows"
          description: Look for a client that leaks them, or raise broker.max_connections.

      - alert: GemingaDescriptorsNearLimit
        expr: process_open_fds / process_max_fds > 0.9 and on (job, instance) geminga_node_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has nearly run out of file descriptors"
          description: Raise the hard limit on open files.

  - name: geminga-tenants
    rules:
      - alert: GemingaBacklogGrowing
        expr: |
          sum by (cluster, tenant, namespace) (geminga_namespace_backlog_bytes)
            > (sum by (cluster, tenant, namespace) (geminga_namespace_backlog_bytes offset 15m) > 1e9)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The backlog of {{ $labels.namespace }} has grown to {{ $value | humanize1024 }}B"
          description: A subscription has no consumers, or they are too slow.

      - alert: GemingaBacklogEvicted
        expr: sum by (cluster, tenant, namespace) (rate(geminga_namespace_backlog_evictions_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }} is losing unconsumed messages to its backlog quota"
          description: Its policy is consumer_backlog_eviction, and a subscription is too far behind.

      - alert: GemingaProducersBlocked
        expr: sum by (cluster, tenant, namespace) (rate(geminga_namespace_blocked_producers_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The backlog quota of {{ $labels.namespace }} is turning producers away"
          description: They can publish again once the backlog is consumed or the quota raised.

      - alert: GemingaTenantThrottled
        expr: sum by (cluster, tenant) (rate(geminga_namespace_publish_throttles_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tenant }} has been held to a publish rate for half an hour"
          description: Its producers want more than its quota allows.

  - name: geminga-geo-replication
    rules:
      - alert: GemingaReplicationFailing
        expr: sum by (cluster, namespace, remote_cluster) (pulsar_replication_disconnected_count) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} topics of {{ $labels.namespace }} cannot be replicated to {{ $labels.remote_cluster }}"
          description: Their backlog is kept meanwhile. `geminga admin topics stats` gives the reason.

      - alert: GemingaReplicationLagging
        expr: max by (cluster, namespace, remote_cluster) (pulsar_replication_delay_in_seconds) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote_cluster }} is {{ $value | humanizeDuration }} behind on {{ $labels.namespace }}"
          description: The link is down or too slow, or replicatorDispatchRate is below what is published.

  - name: geminga-transactions
    rules:
      - alert: GemingaTransactionOpenForLong
        expr: max by (cluster) (geminga_transactions_oldest_seconds{status="open"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A transaction has been open for {{ $value | humanizeDuration }}"
          description: Consumers of its topics get nothing newer. `geminga admin transactions list` names it.

      - alert: GemingaTransactionCoordinatorFailing
        expr: sum by (cluster) (increase(geminga_transaction_coordinator_failures_total[3m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A transaction coordinator cannot load or write its log"
          description: Its transactions cannot end, so their topics' consumers wait. The broker's log names it and the cause.

      - alert: GemingaTransactionOverdue
        expr: max by (cluster, tenant, namespace) (geminga_namespace_transaction_overdue_seconds) > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A topic of {{ $labels.namespace }} holds a transaction {{ $value | humanizeDuration }} past its time-out"
          description: Its coordinator cannot load or cannot reach the topic. `geminga admin transactions coordinators` shows which is down.

      - alert: GemingaTransactionNotEnding
        expr: max by (cluster) (geminga_transactions_oldest_seconds{status="ending"}) > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A decided transaction cannot reach one of its topics"
          description: The topic cannot load, or brokers cannot reach each other's peer ports. `geminga admin transactions get` names the topic.
