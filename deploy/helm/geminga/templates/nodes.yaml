{{- range $role := without (include "geminga.roles" . | splitList " ") "proxy" }}
{{- $of := dict "root" $ "role" $role }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "geminga.metadata" $of | nindent 2 }}
spec:
  serviceName: {{ $.Release.Name }}-nodes
  replicas: {{ int (get $.Values $role).replicas }}
  {{- /* The first members are ready only once all of them run. Updates still go one at a time. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "geminga.selector" $of | nindent 6 }}
  template: {{- include "geminga.pod" $of | nindent 4 }}
  {{- with include "geminga.volumes" $of | fromYaml }}
  volumeClaimTemplates:
    {{- range $name, $volume := . }}
    - metadata:
        name: {{ $name }}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $volume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $volume.size }}}
    {{- end }}
  {{- end }}
{{- end }}
