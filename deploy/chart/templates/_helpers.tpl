{{/* A cluster has one cloud controller, so the names of objects don't depend on the release's. */}}

{{- define "kubemoor.namespace" -}}
{{ .Values.namespace | default .Release.Namespace }}
{{- end }}

{{/* Takes the component. */}}
{{- define "kubemoor.selector" -}}
app.kubernetes.io/name: kubemoor
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the component and the root. */}}
{{- define "kubemoor.labels" -}}
{{- $root := last . -}}
{{ include "kubemoor.selector" (first .) }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{/* The metadata of an object in the pods' namespace. Takes the component and the root. */}}
{{- define "kubemoor.metadata" -}}
name: kubemoor-{{ first . }}
namespace: {{ include "kubemoor.namespace" (last .) | quote }}
labels:
  {{- include "kubemoor.labels" . | nindent 2 }}
{{- end }}

{{/* The metadata of an object in no namespace. Takes the component and the root. */}}
{{- define "kubemoor.clusterMetadata" -}}
name: kubemoor-{{ first . }}
labels:
  {{- include "kubemoor.labels" . | nindent 2 }}
{{- end }}

{{- define "kubemoor.taggedImage" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "kubemoor.image" -}}
{{ include "kubemoor.taggedImage" . }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* JSON: `accounts`, each with the `path` of its config in the pod, and their distinct `providers`. */}}
{{- define "kubemoor.clouds" -}}
{{- $accounts := deepCopy .Values.clouds }}
{{- $single := .Values.cloudConfig }}
{{- if and $accounts (or .Values.cloudProvider $single.hostPath $single.secretName $single.content) }}
  {{- fail "set either clouds, or cloudProvider and cloudConfig" }}
{{- else if not $accounts }}
  {{- $provider := required "set cloudProvider to aws, azure or gce" .Values.cloudProvider }}
  {{- $accounts = list (set (deepCopy $single) "provider" $provider) }}
{{- end }}
{{- $providers := list }}
{{- range $index, $account := $accounts }}
  {{- $places := compact (list .hostPath .secretName .content) }}
  {{- if gt (len $places) 1 }}
    {{- fail "a cloud config comes from only one of hostPath, secretName and content" }}
  {{- else if and (not $places) (eq .provider "azure") }}
    {{- $_ := set $account "hostPath" "/etc/kubernetes/azure.json" }}
  {{- else if .content }}
    {{- $_ := set $account "secretName" "kubemoor-controller" }}
    {{- $_ := set $account "secretKey" (printf "cloud-%d" $index) }}
  {{- end }}
  {{- $inSecret := ternary "" (printf "/etc/kubemoor/cloud-%d/config" $index) (empty .secretName) }}
  {{- $_ := set $account "path" (.hostPath | default $inSecret) }}
  {{- $providers = append $providers .provider | uniq }}
{{- end }}
{{- dict "accounts" $accounts "providers" $providers | toJson }}
{{- end }}

{{/*
JSON: the `count` of Nodes that the controller may run on, which is 0 if helm can't tell, and the
`roles` that mark control-plane machines. The API server warns of the old role, so it is there only
if a Node has no other.
*/}}
{{- define "kubemoor.machines" -}}
{{- $own := .Values.controller }}
{{- $current := "node-role.kubernetes.io/control-plane" }}
{{- $old := "node-role.kubernetes.io/master" }}
{{- $roles := list $current }}
{{- $count := 0 }}
{{- if not $own.affinity }}
  {{- range (lookup "v1" "Node" "" "").items }}
    {{- $labels := .metadata.labels | default dict }}
    {{- $fits := or (not (empty $own.nodeSelector)) (hasKey $labels $current) (hasKey $labels $old) }}
    {{- range $key, $value := $own.nodeSelector }}
      {{- $fits = and $fits (hasKey $labels $key) (eq (get $labels $key) $value) }}
    {{- end }}
    {{- if $fits }}
      {{- $count = add1 $count }}
    {{- end }}
    {{- if and (hasKey $labels $old) (not (hasKey $labels $current)) }}
      {{- $roles = list $current $old }}
    {{- end }}
  {{- end }}
{{- end }}
{{- dict "count" $count "roles" $roles | toJson }}
{{- end }}

{{/* Not empty if there are agents. */}}
{{- define "kubemoor.hasAgents" -}}
{{ if and .Values.agent.enabled (not .Values.dryRun) }}true{{ end }}
{{- end }}

{{/* The variables that lead a pod past the Service address, if the real one is known. */}}
{{- define "kubemoor.apiServerEnv" -}}
{{- $host := .Values.apiServer.host }}
{{- $port := .Values.apiServer.port }}
{{- if not $host }}
  {{- $info := lookup "v1" "ConfigMap" "kube-public" "cluster-info" | dig "data" "kubeconfig" "" }}
  {{- range fromYaml $info | dig "clusters" list | default list }}
    {{- $url := urlParse (dig "cluster" "server" "" .) }}
    {{- $host = $url.hostname }}
    {{- $port = regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default 443 }}
  {{- end }}
{{- end }}
{{- if $host -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ $host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ $port | quote }}
{{- end }}
{{- end }}

{{/* What a pod needs to start with no CNI and no cluster DNS. */}}
{{- define "kubemoor.bootstrap" -}}
hostNetwork: true
dnsPolicy: Default
priorityClassName: system-node-critical
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes the user's ID. */}}
{{- define "kubemoor.podSecurity" -}}
runAsNonRoot: {{ ne (int .) 0 }}
runAsUser: {{ int . }}
runAsGroup: {{ int . }}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kubemoor.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
{{- end }}
