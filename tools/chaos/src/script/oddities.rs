//! Values that only just pass the API server's validation, spelt as kube-apiserver 1.34 stores them.

use serde_json::{Value, json};

/// The last moment that Go can write, which is beyond what some libraries can read.
const END_OF_TIME: &str = "9999-12-31T23:59:59Z";

/// What someone else writes to an ordinary Service, which must be served as before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Oddity {
    ConditionWithoutTime,
    EmptyConditionTwice,
    ConditionsAtBothEndsOfTime,
    ManagedFieldsAtEndOfTime,
}

impl Oddity {
    pub(super) const ALL: [Self; 4] = [
        Self::ConditionWithoutTime,
        Self::EmptyConditionTwice,
        Self::ConditionsAtBothEndsOfTime,
        Self::ManagedFieldsAtEndOfTime,
    ];

    /// A merge patch, of either the status or the metadata.
    pub(crate) fn patch(self) -> Value {
        let condition = |kind: &str, status: &str, time: Option<&str>| {
            json!({
                "type": kind, "status": status, "lastTransitionTime": time,
                "reason": "", "message": "", "observedGeneration": -1,
            })
        };
        let conditions = match self {
            Self::ConditionWithoutTime => vec![condition("Reviewed", "True", None)],
            Self::EmptyConditionTwice => vec![condition("", "", None); 2],
            Self::ConditionsAtBothEndsOfTime => vec![
                condition("first of all", "maybe", Some("0000-01-01T00:00:00Z")),
                condition("last of all", "maybe", Some(END_OF_TIME)),
            ],
            Self::ManagedFieldsAtEndOfTime => {
                return json!({"metadata": {"managedFields": [{
                    "manager": "restore", "operation": "Update", "apiVersion": "v1",
                    "time": END_OF_TIME, "fieldsType": "FieldsV1",
                    "fieldsV1": {"f:spec": {"f:sessionAffinity": {}}},
                }]}});
            }
        };
        json!({"status": {"conditions": conditions}})
    }
}

/// Services that a controller may serve or refuse, as long as they stop no other and can be deleted.
pub(crate) fn odd_services(provider: &str) -> Vec<Value> {
    let ranges = [
        " 10.0.0.0/8 ",
        "010.0.0.0/8",
        "10.1.2.3/08",
        "::ffff:10.0.0.0/120",
    ];
    let sctp = json!({"name": "last", "protocol": "SCTP", "port": 65535, "targetPort": "named"});
    let ports = [
        json!({"port": -1, "protocol": "", "error": ""}),
        json!({"port": 70000, "protocol": "none"}),
    ];
    let ingress = json!([{}, {"ip": "010.0.0.1", "ipMode": "VIP", "ports": ports}]);
    let differences = [
        json!({"spec": {"loadBalancerSourceRanges": ranges}}),
        json!({"spec": {"loadBalancerIP": "not an address", "externalIPs": ["010.0.0.1"]}}),
        json!({"spec": {"allocateLoadBalancerNodePorts": false}}),
        json!({"spec": {"ports": [sctp]}}),
        json!({"metadata": {"annotations": {
            "service.beta.kubernetes.io/load-balancer-source-ranges": " ", "empty": "",
        }}}),
        json!({
            "metadata": {"annotations": {"kubemoor.io/cloud": "nowhere"}},
            "status": {"loadBalancer": {"ingress": ingress}},
        }),
        json!({"spec": {
            "type": "ClusterIP", "clusterIP": "None", "ports": null, "externalTrafficPolicy": null,
        }}),
        json!({"spec": {
            "type": "ExternalName", "externalName": "db.example.com.",
            "ports": null, "externalTrafficPolicy": null,
        }}),
    ];
    let complete = |(number, difference)| {
        let mut service = json!({
            "metadata": {
                // The longest name that is allowed.
                "name": format!("{ODD_NAME}{number:059}"), "namespace": "default",
                "annotations": {"kubemoor.io/cloud": provider},
            },
            "spec": {
                "type": "LoadBalancer", "externalTrafficPolicy": "Cluster",
                "ports": [{"name": "web", "protocol": "TCP", "port": 80}],
            },
        });
        json_patch::merge(&mut service, difference);
        service
    };
    differences.iter().enumerate().map(complete).collect()
}

/// Begins the name of each of the [`odd_services`].
pub(crate) const ODD_NAME: &str = "odd-";
