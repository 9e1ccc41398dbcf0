{{- if int .Values.proxy.replicas }}
{{- $of := dict "root" . "role" "proxy" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "geminga.metadata" $of | nindent 2 }}
spec:
  replicas: {{ int .Values.proxy.replicas }}
  strategy:
    {{- /* Where pods may not share a node, there may be no room for one more. */}}
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ eq .Values.proxy.antiAffinity "required" | ternary 1 0 }}}
  selector:
    matchLabels: {{- include "geminga.selector" $of | nindent 6 }}
  template: {{- include "geminga.pod" $of | nindent 4 }}
{{- end }}
