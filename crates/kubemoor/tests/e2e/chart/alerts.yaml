# promtool's tests of the chart's alerts. Time starts at 0, and the series have a sample each minute.
rule_files: [rules.json]
evaluation_interval: 1m
tests:
  - name: a sound cluster, with a standby, a change of leader and one throttled call, is quiet
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="kubemoor-controller",instance="a",name="cloud-controller-manager"}', values: 1+0x20 0+0x60}
      - {series: 'leader_election_master_status{job="kubemoor-controller",instance="b",name="cloud-controller-manager"}', values: 0+0x22 1+0x60}
      - {series: 'kubemoor_cloud_config_last_load_successful{job="kubemoor-controller"}', values: 1+0x80}
      - {series: 'kubemoor_withheld_node_deletions{job="kubemoor-controller"}', values: 0+0x80}
      - {series: 'kubemoor_unmatched_nodes{job="kubemoor-controller"}', values: 0+0x80}
      - {series: 'kubemoor_services{job="kubemoor-controller",state="served"}', values: 500+0x80}
      - {series: 'kubemoor_services{job="kubemoor-controller",state="progressing"}', values: 500+0x80}
      - {series: 'kubemoor_cloud_requests_total{job="kubemoor-controller",cloud="gce",outcome="answered"}', values: 0+60x80}
      - {series: 'kubemoor_cloud_requests_total{job="kubemoor-controller",cloud="gce",outcome="throttled"}', values: 0+0x5 1+0x75}
      - {series: 'cloudprovider_aws_api_request_errors{job="kubemoor-controller"}', values: 0+20x80}
      - {series: 'cloudprovider_aws_api_request_duration_seconds_count{job="kubemoor-controller"}', values: 0+60x80}
      - {series: 'kubemoor_service_stuck_since_seconds{job="kubemoor-controller",service_name="slow",state="pending"}', values: 0+0x8 stale}
      - {series: 'kubemoor_node_uninitialized_since_seconds{job="kubemoor-controller",node_name="slow"}', values: 0+0x8 stale}
      - {series: 'kubemoor_service_stuck_since_seconds{job="another",service_name="web",state="exposed"}', values: 0+0x80}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[80m])', eval_time: 80m, exp_samples: []}

  - name: each stuck Service fires in its time, across a change of leader, until it recovers
    interval: 1m
    input_series:
      - {series: 'kubemoor_service_stuck_since_seconds{job="kubemoor-controller",instance="a",service_namespace="shop",service_name="db",state="exposed"}', values: 0+0x20 stale}
      - {series: 'kubemoor_service_stuck_since_seconds{job="kubemoor-controller",instance="a",service_namespace="shop",service_name="odd",state="refused"}', values: 0+0x20}
      - {series: 'kubemoor_service_stuck_since_seconds{job="kubemoor-controller",instance="a",service_namespace="shop",service_name="api",state="failing"}', values: 0+0x20}
      - {series: 'kubemoor_service_stuck_since_seconds{job="kubemoor-controller",instance="a",service_namespace="shop",service_name="web",state="pending"}', values: 0+0x7 stale}
      - {series: 'kubemoor_service_stuck_since_seconds{job="kubemoor-controller",instance="b",service_namespace="shop",service_name="web",state="pending"}', values: _x9 0+0x10}
    alert_rule_test:
      - {alertname: KubemoorServiceExposed, eval_time: 1m}
      - alertname: KubemoorServiceExposed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, service_namespace: shop, service_name: db}
            exp_annotations:
              summary: The Service shop/db is open wider than it asks.
              description: &cause Its condition kubemoor.io/LoadBalancerReady has the cause.
      - {alertname: KubemoorServiceExposed, eval_time: 21m}
      - {alertname: KubemoorServiceRefused, eval_time: 4m}
      - alertname: KubemoorServiceRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, service_namespace: shop, service_name: odd}
            exp_annotations: {summary: The Service shop/odd is refused until someone acts., description: *cause}
      - {alertname: KubemoorServiceFailing, eval_time: 9m}
      - alertname: KubemoorServiceFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, service_namespace: shop, service_name: api}
            exp_annotations: {summary: The Service shop/api is held up by calls to the cloud that fail., description: *cause}
      - {alertname: KubemoorServicePending, eval_time: 9m}
      - alertname: KubemoorServicePending
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, service_namespace: shop, service_name: web}
            exp_annotations: {summary: The Service shop/web is still waiting for its load balancer., description: *cause}

  - name: more stuck Services than have series of their own
    interval: 1m
    input_series:
      - {series: 'kubemoor_services{job="kubemoor-controller",state="failing"}', values: 101+0x20}
      - {series: 'kubemoor_services{job="kubemoor-controller",state="refused"}', values: 100+0x20}
    alert_rule_test:
      - {alertname: KubemoorManyServicesStuck, eval_time: 9m}
      - alertname: KubemoorManyServicesStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, state: failing}
            exp_annotations: {summary: 101 Services are failing. `kubemoor status --all` lists them.}

  - name: Nodes that stay tainted, are kept, or match no machine
    interval: 1m
    input_series:
      - {series: 'kubemoor_node_uninitialized_since_seconds{job="kubemoor-controller",node_name="worker"}', values: _ 60+0x20}
      - {series: 'kubemoor_withheld_node_deletions{job="kubemoor-controller",account="a"}', values: 1+0x60}
      - {series: 'kubemoor_unmatched_nodes{job="kubemoor-controller"}', values: 1+0x60}
    alert_rule_test:
      - {alertname: KubemoorNodeUninitialized, eval_time: 10m}
      - alertname: KubemoorNodeUninitialized
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, node_name: worker}
            exp_annotations: {summary: "The Node worker still has the uninitialized taint, so ordinary pods avoid it."}
      - {alertname: KubemoorDeletionsWithheld, eval_time: 29m}
      - alertname: KubemoorDeletionsWithheld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: kubemoor-controller, account: a}
            exp_annotations: {summary: Nodes are kept although their machines can't be found. Their Events say why.}
      - {alertname: KubemoorUnmatchedNodes, eval_time: 59m}
      - alertname: KubemoorUnmatchedNodes
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: info, job: kubemoor-controller}
            exp_annotations: {summary: "Nodes are not Ready, have no provider ID and match no machine."}

  - name: a cloud that throttles, across a restart, and one whose calls fail
    interval: 1m
    input_series:
      - {series: 'kubemoor_cloud_requests_total{job="kubemoor-controller",cloud="gce",source="gce.conf",outcome="throttled"}', values: 0+1x8 0+1x12 12+0x20}
      - {series: 'cloudprovider_aws_api_request_errors{job="kubemoor-controller"}', values: 0+40x30}
      - {series: 'cloudprovider_aws_api_request_duration_seconds_count{job="kubemoor-controller"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: KubemoorCloudThrottling, eval_time: 15m}
      - alertname: KubemoorCloudThrottling
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, cloud: gce, source: gce.conf}
            exp_annotations: {summary: "The cloud keeps throttling the calls of an account, so changes are slow."}
      - {alertname: KubemoorCloudThrottling, eval_time: 32m}
      - {alertname: KubemoorCloudCallsFailing, eval_time: 15m}
      - alertname: KubemoorCloudCallsFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, cloud: aws}
            exp_annotations: {summary: "Most calls to the cloud fail. Check credentials, permissions and quota."}

  - name: no leader, and a config that is not in effect
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="kubemoor-controller",name="cloud-controller-manager"}', values: 0+0x20}
      - {series: 'kubemoor_cloud_config_last_load_successful{job="kubemoor-controller",cloud="aws"}', values: 0+0x20}
    alert_rule_test:
      - {alertname: KubemoorNoLeader, eval_time: 4m}
      - alertname: KubemoorNoLeader
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No kubemoor controller leads, so Nodes, routes and load balancers go unattended."}
      - {alertname: KubemoorConfigRejected, eval_time: 9m}
      - alertname: KubemoorConfigRejected
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: kubemoor-controller, cloud: aws}
            exp_annotations: {summary: The newest text of a cloud config is not in effect. The log says why.}
