apiVersion: v1
kind: Service
metadata: {{- include "geminga.metadata" (dict "root" . "name" "nodes") | nindent 2 }}
spec:
  clusterIP: None
  {{- /* Nodes must find each other to become ready, and while they stop. */}}
  publishNotReadyAddresses: true
  selector: {{- include "geminga.selector" (dict "root" .) | nindent 4 }}
  ports:
    - {name: peer, port: 3181}
{{- range $role := without (include "geminga.roles" . | splitList " ") "coord" "bookie" }}
{{- $of := dict "root" $ "role" $role }}
{{- $service := (get $.Values $role).service | default dict }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "geminga.metadata" $of | nindent 2 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type | default "ClusterIP" }}
  selector: {{- include "geminga.selector" $of | nindent 4 }}
  ports:
    {{- range $name, $port := include "geminga.ports" $of | fromYaml }}
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
    {{- end }}
{{- end }}
