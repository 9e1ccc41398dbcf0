{{- range $role := include "geminga.roles" . | splitList " " }}
{{- $of := dict "root" $ "role" $role }}
{{- $isLoneMember := and (eq $role "coord") (eq (int $.Values.coord.replicas) 1) }}
{{- $isNeededBookie := and (eq $role "bookie") (not (include "geminga.sparesABookie" $)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "geminga.metadata" $of | nindent 2 }}
spec:
  maxUnavailable: {{ or $isLoneMember $isNeededBookie | ternary 0 1 }}
  selector:
    matchLabels: {{- include "geminga.selector" $of | nindent 6 }}
{{- end }}
