{{/* Templates that are for one role take a dict of `root` and `role`. */}}

{{- define "geminga.selector" -}}
app.kubernetes.io/name: geminga
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* `name` follows the release's, and is the role by default. */}}
{{- define "geminga.metadata" -}}
name: {{ .root.Release.Name }}-{{ .name | default .role }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "geminga.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ .root.Chart.Name }}-{{ .root.Chart.Version }}
{{- end }}

{{/* What follows a pod's name in its address. */}}
{{- define "geminga.domain" -}}
{{ .Release.Name }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "geminga.metadataUrl" -}}
{{- if .Values.metadataUrl }}
  {{- .Values.metadataUrl }}
{{- else }}
  {{- $members := list }}
  {{- range until (int .Values.coord.replicas) }}
    {{- $members = append $members (printf "%s-coord-%d.%s:3181" $.Release.Name . (include "geminga.domain" $)) }}
  {{- end }}
  {{- print "coord://" (join "," $members) }}
{{- end }}
{{- end }}

{{/* The roles that have pods, with spaces between. */}}
{{- define "geminga.roles" -}}
{{ if not .Values.metadataUrl }}coord {{ end }}bookie broker{{ if int .Values.proxy.replicas }} proxy{{ end }}
{{- end }}

{{/* A role's ports for clients and tools, by name. */}}
{{- define "geminga.ports" -}}
{{- $tls := .root.Values.tls }}
{{- $servesClients := has .role (list "broker" "proxy") }}
{{- if not (and $tls.secretName $tls.only) }}
http: 8080
{{ if $servesClients }}pulsar: 6650{{ end }}
{{- end }}
{{- if $tls.secretName }}
https: 8443
{{ if $servesClients }}pulsar-tls: 6651{{ end }}
{{- end }}
{{- end }}

{{/* Not empty if Kubernetes copies a node's zone to the labels of its pods. */}}
{{- define "geminga.knowsZones" -}}
{{ if semverCompare ">=1.35.0-0" .Capabilities.KubeVersion.Version }}yes{{ end }}
{{- end }}

{{/* Not empty if topics stay available, and recoverable, while one bookie is away. */}}
{{- define "geminga.sparesABookie" -}}
{{- $sizes := splitList "/" .Values.quorum }}
{{- $ensemble := int (index $sizes 0) }}
{{- $write := int (index $sizes 1) }}
{{- $ack := int (index $sizes 2) }}
{{- if and (gt $ack 1) (or (lt $ack $write) (gt (int .Values.bookie.replicas) $ensemble)) }}yes{{ end }}
{{- end }}
