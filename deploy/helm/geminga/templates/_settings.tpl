{{/* Puts each value of `tree` into the dict `into`, as text under its dotted key. */}}
{{- define "geminga.flatten" -}}
{{- range $name, $value := .tree }}
  {{- $key := print ($.prefix | default "") $name }}
  {{- if kindIs "map" $value }}
    {{- include "geminga.flatten" (dict "tree" $value "prefix" (print $key ".") "into" $.into) }}
  {{- else if kindIs "slice" $value }}
    {{- $_ := set $.into $key (join "," $value) }}
  {{- else if kindIs "string" $value }}
    {{- $_ := set $.into $key $value }}
  {{- else if not (kindIs "invalid" $value) }}
    {{- /* Printed in any other way, a million would be 1e+06. */}}
    {{- $_ := set $.into $key (toJson $value) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* As JSON, the `settings` or `secretFiles` (say which in `table`) that the user gives a role. */}}
{{- define "geminga.given" -}}
{{- $given := dict }}
{{- range list .root.Values (get .root.Values .role) }}
  {{- include "geminga.flatten" (dict "tree" (get . $.table | default dict) "into" $given) }}
{{- end }}
{{- toJson $given }}
{{- end }}

{{/* As JSON, the SECRET/KEY of each key of a role that names a file. */}}
{{- define "geminga.secretFiles" -}}
{{- $files := include "geminga.given" (dict "root" .root "role" .role "table" "secretFiles") | fromJson }}
{{- with .root.Values.tls.secretName }}
  {{- $_ := set $files "tls.cert_file" (print . "/tls.crt") }}
  {{- $_ := set $files "tls.key_file" (print . "/tls.key") }}
{{- end }}
{{- with .root.Values.peerTls.secretName }}
  {{- /* The user's comes first, for a Secret without ca.crt or while the CA changes. */}}
  {{- $_ := set $files "peer.ca_file" (get $files "peer.ca_file" | default (print . "/ca.crt")) }}
  {{- $_ := set $files "peer.cert_file" (print . "/tls.crt") }}
  {{- $_ := set $files "peer.key_file" (print . "/tls.key") }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* Variables rather than flags, so that `doctor` and `metadata` under `kubectl exec` see them too. */}}
{{- define "geminga.env" -}}
{{- $values := .root.Values }}
{{- $keys := dict
  "roles" .role
  "metadata" (include "geminga.metadataUrl" .root)
  "cluster_name" ($values.clusterName | default .root.Release.Name)
  "io" $values.io
  "bind" "0.0.0.0"
}}
{{- if ne .role "proxy" }}
  {{- $_ := set $keys "cluster.quorum" $values.quorum }}
{{- end }}
{{- if eq .role "broker" }}
  {{- $_ := set $keys "shard_port_base" "6700" }}
{{- else if ne .role "proxy" }}
  {{- $_ := set $keys "data_dir" "/var/lib/geminga" }}
{{- end }}
{{- if and (eq .role "bookie") $values.bookie.journal.separate }}
  {{- $_ := set $keys "journal_dir" "/var/lib/geminga-journal/journal" }}
{{- end }}
{{- if $values.tls.secretName }}
  {{- $_ := set $keys "tls.only" (toJson $values.tls.only) }}
{{- end }}
{{- if $values.peerTls.secretName }}
  {{- $_ := set $keys "peer.transport" $values.peerTls.transport }}
{{- end }}
{{- range $key, $_ := include "geminga.secretFiles" . | fromJson }}
  {{- $_ := set $keys $key (print "/etc/geminga/secrets/" $key) }}
{{- end }}
{{- range $key, $value := include "geminga.given" (dict "root" .root "role" .role "table" "settings") | fromJson }}
  {{- $_ := set $keys $key $value }}
{{- end }}
{{- if ne .role "proxy" }}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: GEMINGA_ADVERTISE
  value: $(POD_NAME).{{ include "geminga.domain" .root }}
{{- end }}
{{- if eq .role "bookie" }}
{{- $byNode := or (eq $values.bookie.rack "node") (empty (include "geminga.knowsZones" .root)) }}
- name: GEMINGA_RACK
  valueFrom:
    fieldRef:
      fieldPath: {{ $byNode | ternary "spec.nodeName" "metadata.labels['topology.kubernetes.io/zone']" }}
{{- end }}
{{- if not (hasKey $keys "shards") }}
{{- /* Left to itself, a pod without a CPU limit would run one for each of the machine's CPUs. */}}
- name: GEMINGA_SHARDS
  valueFrom:
    resourceFieldRef: {resource: requests.cpu, divisor: "1"}
{{- end }}
{{- range $key, $value := $keys }}
- name: GEMINGA_{{ $key | replace "." "_" | upper }}
  {{- /* Kubernetes expands $(NAME) in a value, and reads $$ as $. */}}
  value: {{ $value | replace "$" "$$" | quote }}
{{- end }}
{{- with (get $values .role).env }}
{{ toYaml . }}
{{- end }}
{{- end }}
