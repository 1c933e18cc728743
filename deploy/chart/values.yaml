# aws, azure or gce. This is the one value that must be set, unless `clouds` is.
cloudProvider: ""

# The cloud's config, from at most one of three places. AWS and GCE can do without.
# On Azure the default is the hostPath /etc/kubernetes/azure.json.
cloudConfig:
  # A file on the control-plane machines. See controller.runAsUser.
  hostPath: ""
  # A Secret in the controller's namespace.
  secretName: ""
  secretKey: cloud-config
  # The text itself, which the chart puts into a Secret.
  content: ""

# Several clouds or accounts, in place of the two values above. Each item has a `provider`, and
# the keys of `cloudConfig`. The first serves a Service that names none.
clouds: []

# Part of the names of cloud resources. When taking over, keep the old controller's.
clusterName: kubernetes

# The pods' range, or one of each IP family with a comma between.
clusterCIDR: ""
# A cloud route for each Node's pod CIDR. Has effect once clusterCIDR is set.
configureCloudRoutes: true
# Turn this on only if kube-controller-manager's --allocate-node-cidrs is off.
allocateNodeCIDRs: false

# Approve kubelets' requests for serving certificates. See docs/reference/serving-certificates.md.
servingCertificates:
  enabled: false
  # The domains of Nodes' names that are yours, where the cloud doesn't list them.
  domains: []

# Drain a Node before the cloud interrupts its machine. This turns on agent.interruptionNotices
# too. See docs/reference/drain.md.
interruptionDrain:
  enabled: false

# The Nodes that get kubemoor.io/capacity-type: all, none, or those that kubemoor has initialised,
# which is the default.
capacityTypeLabel: ""
# The machines' tags that become labels, each as KEY (for tag.kubemoor.io/KEY) or KEY=LABEL.
nodeLabelsFromTags: []

# Log what would change, and write nothing: one controller with read-only rights, and no agent.
dryRun: false

# Where the pods run. Empty means the release's namespace.
namespace: kube-system

# The API server's own address, which works before kube-proxy does. If the host is empty,
# `helm install` takes the one in kube-public/cluster-info, and failing that the Service address.
apiServer:
  host: ""
  port: 6443

image:
  repository: kubemoor
  # The default is the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

controller:
  # Each needs a machine of its own, as it uses the host's port. The default is 2, or 1 if helm
  # finds only one such machine in the cluster.
  replicas: null
  # Health and metrics. Upstream has 10258 and 10268, so both programs fit on one machine.
  port: 10278
  extraArgs: []
  env: []
  extraVolumes: []
  extraVolumeMounts: []
  # More rules for its ClusterRole, if extraArgs need them.
  extraRules: []
  serviceAccountAnnotations: {}
  podLabels: {}
  podAnnotations: {}
  # The default is 65532, or root with no capabilities if a cloud config is a host file, as that
  # is usually readable by root alone.
  runAsUser: null
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  # The default replaces one replica at a time. With all of them allowed to be unavailable, the
  # Deployment counts as available even when none runs.
  maxUnavailable: null
  # The default is the control-plane machines. A nodeSelector or an affinity replaces it.
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
    - {key: node.kubernetes.io/not-ready, operator: Exists}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node-role.kubernetes.io/master, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}

agent:
  # Without agents the controller initialises every Node, from the cloud's API.
  enabled: true
  # The admission policies that confine each agent to its own Node, and keep agents and kubelets
  # from the labels that the controller gives. They need Kubernetes 1.30.
  confine: true
  # Show spot and maintenance notices on the Node.
  interruptionNotices: false
  # Such as [ipv4, ipv6]. On AWS, the same as NodeIPFamilies in the cloud config.
  ipFamilies: []
  extraArgs: []
  resources:
    requests: {cpu: 5m, memory: 16Mi}
  nodeSelector: {}
  tolerations:
    - operator: Exists

# Answers Azure's shared health probe on each Linux machine, in the agent's pod. See
# docs/reference/health-probe-proxy.md.
healthProbeProxy:
  enabled: false
  # The same as clusterServiceSharedLoadBalancerHealthProbePort in azure.json.
  port: 10356
  # kube-proxy's health port.
  targetPort: 10256

# The agent on Windows machines, as a HostProcess pod. See docs/reference/windows.md.
windows:
  enabled: false
  # The default is the image above, with -windows after its tag.
  image: ""

# Both need the Prometheus operator's resource definitions.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap with a Grafana dashboard, for Grafana's sidecar. See docs/reference/monitoring.md.
dashboard:
  enabled: false
  # The default is the pods' namespace.
  namespace: ""
  # The sidecar finds dashboards by this label.
  labels: {grafana_dashboard: "1"}
  annotations: {}
