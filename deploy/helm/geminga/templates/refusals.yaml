{{- /* What values.schema.json cannot say. It renders nothing. */}}
{{- $values := .Values }}

{{- if not (regexMatch "^[a-z][-a-z0-9]{0,44}$" .Release.Name) }}
  {{- fail "The release's name must start with a letter and have at most 45 letters, digits and hyphens, since Services and pods are named after it" }}
{{- end }}

{{- $sizes := splitList "/" $values.quorum }}
{{- $ensemble := int (index $sizes 0) }}
{{- if or (lt $ensemble (int (index $sizes 1))) (lt (int (index $sizes 1)) (int (index $sizes 2))) }}
  {{- fail "quorum must be ENSEMBLE/WRITE/ACK, with none larger than the one before, such as 3/3/2" }}
{{- end }}
{{- if lt (int $values.bookie.replicas) $ensemble }}
  {{- fail (printf "quorum %s needs bookie.replicas of at least %d" $values.quorum $ensemble) }}
{{- end }}

{{- if and (eq $values.bookie.rack "zone") (not (include "geminga.knowsZones" .)) }}
  {{- fail "bookie.rack=zone needs Kubernetes 1.35, before which a pod is not told its zone. Set it to node" }}
{{- end }}

{{- if and (eq $values.io "uring") (eq $values.seccompProfile.type "RuntimeDefault") }}
  {{- fail "RuntimeDefault denies io_uring. Set seccompProfile.type to Localhost or Unconfined, or io to epoll" }}
{{- end }}
{{- if ne (eq $values.seccompProfile.type "Localhost") (hasKey $values.seccompProfile "localhostProfile") }}
  {{- fail "seccompProfile.localhostProfile goes with seccompProfile.type Localhost, and each needs the other" }}
{{- end }}

{{- if and $values.tls.secretName $values.tls.only (not $values.peerTls.secretName) }}
  {{- fail "tls.only needs peerTls.secretName, or the nodes' own port would stay plain. Set that, or tls.only=false" }}
{{- end }}
{{- if and $values.tls.secretName (eq $values.tls.secretName $values.peerTls.secretName) }}
  {{- fail "tls.secretName and peerTls.secretName must differ: the nodes need a CA of their own" }}
{{- end }}

{{- $fixed := "The chart's ports and paths are fixed" }}
{{- $owned := dict
  "cluster_name" "Set clusterName" "cluster.quorum" "Set quorum" "metadata" "Set metadataUrl" "io" "Set io"
  "rack" "Set bookie.rack" "roles" "Each role has its own pods"
  "tls.only" "Set the chart's own tls.only" "tls.cert_file" "Set tls.secretName" "tls.key_file" "Set tls.secretName"
  "peer.transport" "Set peerTls.transport" "peer.cert_file" "Set peerTls.secretName" "peer.key_file" "Set peerTls.secretName"
  "tls.require_client_certificate" "The kubelet's probes show no certificate. Use auth.certificates, which refuses a client without one too"
  "tls.quic" "The chart's Services have no UDP ports"
}}
{{- range list "port" "http_port" "peer_port" "shard_port_base" "tls.port" "tls.http_port" "data_dir" "journal_dir" "ledger_dir" }}
  {{- $_ := set $owned . $fixed }}
{{- end }}

{{- range $role := include "geminga.roles" . | splitList " " }}
  {{- $settings := include "geminga.given" (dict "root" $ "role" $role "table" "settings") | fromJson }}
  {{- $files := include "geminga.given" (dict "root" $ "role" $role "table" "secretFiles") | fromJson }}
  {{- range $key, $source := $files }}
    {{- if not (regexMatch "^[-.a-z0-9]+/[-._a-zA-Z0-9]+$" $source) }}
      {{- fail (printf "secretFiles must give %s as SECRET/KEY, such as geminga-auth/secret.key" $key) }}
    {{- else if hasKey $settings $key }}
      {{- fail (printf "%s is in both settings and secretFiles" $key) }}
    {{- end }}
  {{- end }}
  {{- range $key, $value := merge $settings $files }}
    {{- if not (regexMatch "^[a-z0-9_]+([.][a-z0-9_]+)?$" $key) }}
      {{- fail (printf "%q is not a key of docs/settings.md, which look like broker.max_connections" $key) }}
    {{- else if hasKey $owned $key }}
      {{- fail (printf "%s cannot be in settings or secretFiles. %s" $key (get $owned $key)) }}
    {{- else if and (eq $key "advertise") (ne $role "proxy") }}
      {{- fail "advertise can be only in proxy.settings: every other pod advertises its own name" }}
    {{- else if and (regexMatch "^auth[.](token_secret_file|token_public_key_file|token_jwks|htpasswd_file|certificates)$" $key) (ne $value "false") }}
      {{- if not $values.peerTls.secretName }}
        {{- fail (printf "%s needs peerTls.secretName, or any pod could pass for a node" $key) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- /* A role without it would serve its HTTP port to anyone. */}}
  {{- range $table := list "settings" "secretFiles" }}
    {{- $own := dict }}
    {{- include "geminga.flatten" (dict "tree" (get (get $values $role) $table | default dict) "into" $own) }}
    {{- range keys $own }}
      {{- if hasPrefix "auth." . }}
        {{- fail (printf "%s must be the same for every role: move it from %s.%s to %s" . $role $table $table) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
