{{- if (.Values.dashboard).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: {{ .Values.dashboard.namespace | default (include "kubemoor.namespace" .) | quote }}
  {{- include "kubemoor.clusterMetadata" (list "dashboard" .) | nindent 2 }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with .Values.dashboard.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
data:
  kubemoor.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
