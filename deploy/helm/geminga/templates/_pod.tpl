{{- define "geminga.pod" -}}
{{- $values := .root.Values }}
{{- $own := get $values .role }}
{{- $files := include "geminga.secretFiles" . | fromJson }}
{{- $ports := include "geminga.ports" . | fromYaml -}}
metadata:
  labels:
    {{- include "geminga.selector" . | fromYaml | mustMergeOverwrite (deepCopy ($own.podLabels | default dict)) | toYaml | nindent 4 }}
  {{- with $own.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- /* A broker takes up to 15 s to close its sessions and topics, and the others wait for it. */}}
  terminationGracePeriodSeconds: 60
  {{- range $name := list "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" }}
  {{- with get $own $name }}
  {{ $name }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    {{- /* Otherwise every start would walk the whole of each volume. */}}
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {{ toJson $values.seccompProfile }}
    {{- range $name, $value := $values.podSecurityContext }}
    {{ $name }}: {{ toJson $value }}
    {{- end }}
  {{- include "geminga.spread" . | nindent 2 }}
  containers:
    - name: geminga
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: [node]
      env: {{- include "geminga.env" . | trim | nindent 8 }}
      ports:
        {{- range $name, $port := $ports }}
        - {name: {{ $name }}, containerPort: {{ $port }}}
        {{- end }}
      resources: {{- toYaml $own.resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- include "geminga.probes" . | trim | nindent 6 }}
      {{- if has .role (list "broker" "proxy") }}
      lifecycle:
        {{- /* A Service goes on sending new connections for a moment. */}}
        preStop: {sleep: {seconds: 5}}
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $files }}
        - {name: secrets, mountPath: /etc/geminga/secrets, readOnly: true}
        {{- end }}
        {{- range $name, $_ := include "geminga.volumes" . | fromYaml }}
        - {name: {{ $name }}, mountPath: /var/lib/geminga{{ if eq $name "journal" }}-journal{{ end }}}
        {{- end }}
  volumes:
    {{- /* For commands under `kubectl exec`. The server writes nothing there. */}}
    - {name: tmp, emptyDir: {}}
    {{- if $files }}
    - name: secrets
      projected:
        {{- /* 0440: the files belong to root and to fsGroup. */}}
        defaultMode: 288
        sources:
          {{- range $key, $source := $files }}
          - secret:
              name: {{ dir $source | quote }}
              items: [{key: {{ base $source | quote }}, path: {{ quote $key }}}]
          {{- end }}
    {{- end }}
{{- end }}

{{/* A role's persistent volumes, by name. */}}
{{- define "geminga.volumes" -}}
{{- with .root.Values }}
{{- if eq $.role "coord" }}
metadata: {{ toJson .coord.volume }}
{{- else if eq $.role "bookie" }}
ledgers: {{ toJson .bookie.ledgers }}
{{ if .bookie.journal.separate }}journal: {{ toJson .bookie.journal }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "geminga.spread" -}}
{{- $siblings := dict "matchLabels" (include "geminga.selector" . | fromYaml) }}
{{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $siblings -}}
affinity:
  podAntiAffinity:
    {{- if eq (get .root.Values .role).antiAffinity "required" }}
    requiredDuringSchedulingIgnoredDuringExecution:
      - {{ toJson $apart }}
    {{- else }}
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm: {{ toJson $apart }}
    {{- end }}
topologySpreadConstraints:
  - topologyKey: topology.kubernetes.io/zone
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {{ toJson $siblings }}
{{- end }}

{{- define "geminga.probes" -}}
{{- $port := .root.Values.tls.secretName | empty | ternary "http" "https" }}
{{- $status := dict "path" "/status.html" "port" $port "scheme" (upper $port) }}
{{- if eq .role "proxy" }}
{{- /* Its status follows the brokers, whose absence is no reason to restart it. */}}
livenessProbe:
  tcpSocket: {port: {{ $port }}}
  failureThreshold: 6
readinessProbe:
  httpGet: {{ toJson $status }}
  periodSeconds: 2
  timeoutSeconds: 5
{{- else }}
{{- /* A start waits for the metadata store and the other members, and a restart would not help. So it gets a day. */}}
startupProbe:
  httpGet: {{ toJson $status }}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 43200
livenessProbe:
  httpGet: {{ toJson $status }}
  timeoutSeconds: 10
  failureThreshold: 6
{{- /* Updates and evictions go on to the next pod at this sign. Nodes reach each other without it. */}}
readinessProbe:
  httpGet: {{ merge (dict "path" "/geminga/v1/caught-up") $status | toJson }}
  initialDelaySeconds: {{ int .root.Values.dnsCacheSeconds }}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}
{{- end }}
