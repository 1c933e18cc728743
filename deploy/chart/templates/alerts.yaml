{{- if .Values.alerts.enabled }}
{{- $job := `job="kubemoor-controller"` }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kubemoor.metadata" (list "controller" .) | nindent 2 }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: kubemoor
      rules:
        {{- if not .Values.dryRun }}
        - alert: KubemoorNoLeader
          expr: absent(leader_election_master_status{ {{- $job }},name="cloud-controller-manager"} == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No kubemoor controller leads, so Nodes, routes and load balancers go unattended.
        {{- end }}
        - alert: KubemoorConfigRejected
          expr: kubemoor_cloud_config_last_load_successful{ {{- $job -}} } == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The newest text of a cloud config is not in effect. The log says why.
        - alert: KubemoorDeletionsWithheld
          expr: kubemoor_withheld_node_deletions{ {{- $job -}} } > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Nodes are kept although their machines can't be found. Their Events say why.
        - alert: KubemoorUnmatchedNodes
          expr: kubemoor_unmatched_nodes{ {{- $job -}} } > 0
          for: 1h
          labels: {severity: info}
          annotations:
            summary: Nodes are not Ready, have no provider ID and match no machine.
        {{- range (include "kubemoor.clouds" . | fromJson).providers }}
        - alert: KubemoorCloudCallsFailing
          expr: >-
            sum(rate(cloudprovider_{{ . }}_api_request_errors{ {{- $job -}} }[15m]))
            / sum(rate(cloudprovider_{{ . }}_api_request_duration_seconds_count{ {{- $job -}} }[15m])) > 0.5
          for: 15m
          labels: {severity: warning, cloud: {{ . }}}
          annotations:
            summary: Most calls to the cloud fail. Check credentials, permissions and quota.
        {{- end }}
        # One throttled call leaves the window before the alert fires.
        - alert: KubemoorCloudThrottling
          expr: >-
            sum by (cloud, source)
            (increase(kubemoor_cloud_requests_total{ {{- $job }},outcome="throttled"}[10m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The cloud keeps throttling the calls of an account, so changes are slow.
        # These go by the time in the metric and not by `for`, so a new leader doesn't reset them.
        {{- range list
          (list "Exposed" 120 "critical" "is open wider than it asks")
          (list "Refused" 300 "warning" "is refused until someone acts")
          (list "Failing" 600 "warning" "is held up by calls to the cloud that fail")
          (list "Pending" 600 "warning" "is still waiting for its load balancer")
        }}
        - alert: KubemoorService{{ first . }}
          expr: >-
            time() - min by (service_namespace, service_name)
            (kubemoor_service_stuck_since_seconds{ {{- $job }},state="{{ first . | lower }}"}) >= {{ index . 1 }}
          labels: {severity: {{ index . 2 }}}
          annotations:
            summary: The Service {{ `{{ $labels.service_namespace }}/{{ $labels.service_name }}` }} {{ last . }}.
            description: Its condition kubemoor.io/LoadBalancerReady has the cause.
        {{- end }}
        # Only the first 100 in each state have a series, and so an alert, of their own.
        - alert: KubemoorManyServicesStuck
          expr: max by (state) (kubemoor_services{ {{- $job }},state!~"served|progressing"}) > 100
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "{{ `{{ $value }} Services are {{ $labels.state }}` }}. `kubemoor status --all` lists them."
        - alert: KubemoorNodeUninitialized
          expr: time() - min by (node_name) (kubemoor_node_uninitialized_since_seconds{ {{- $job -}} }) >= 600
          labels: {severity: warning}
          annotations:
            summary: The Node {{ `{{ $labels.node_name }}` }} still has the uninitialized taint, so ordinary pods avoid it.
{{- end }}
