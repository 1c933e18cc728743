//! Compute's buckets. Each policy has one for the subscription, and most have one for each resource.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::json;

use super::State;
use super::address::Address;
use crate::{Request, Response, TokenBucket};

/// A bucket's capacity, and what it gains in a minute.
type Size = (u32, u32);

struct Policy {
    name: &'static str,
    resource: Option<Size>,
    subscription: Size,
}

fn policy_of(request: &Request, address: &Address) -> Option<Policy> {
    let (reads, writes) = (Some((36, 12)), Some((12, 4)));
    let call = (
        request.method.as_str(),
        address.kind.name,
        address.name.is_some(),
    );
    let (name, resource, subscription) = match call {
        ("GET", "VirtualMachines", true) => ("LowCostGet", reads, (24000, 8000)),
        ("GET", "VirtualMachines", false) => ("HighCostGet", None, (900, 300)),
        ("GET", "VirtualMachineScaleSets", true) => ("GetVMScaleSet", reads, (2400, 800)),
        ("GET", "VirtualMachineScaleSetVMs", true) => ("GetVMScaleSetVM", reads, (6000, 2000)),
        ("GET", "VirtualMachineScaleSets" | "VirtualMachineScaleSetVMs", false) => {
            ("HighCostGetVMScaleSet", None, (1080, 360))
        }
        ("GET", "ComputeOperations", true) => ("GetOperation", Some((45, 15)), (15000, 5000)),
        ("PUT", "VirtualMachineScaleSets", _) => ("VMScaleSetActions", writes, (1500, 500)),
        ("PUT", "VirtualMachineScaleSetVMs", _) => ("VMScaleSetVMActions", writes, (1500, 500)),
        _ => return None,
    };
    Some(Policy {
        name,
        resource,
        subscription,
    })
}

/// The buckets that have been drawn on, by policy and resource. The subscription's has no resource.
#[derive(Default)]
pub(super) struct Buckets(HashMap<(&'static str, String), TokenBucket>);

impl Buckets {
    fn take(
        &mut self,
        policy: &'static str,
        resource: &str,
        (capacity, refill): Size,
    ) -> Result<u32, Duration> {
        let bucket = self.0.entry((policy, resource.to_lowercase()));
        bucket
            .or_insert_with(|| TokenBucket::new(capacity, f64::from(refill) / 60.0))
            .take()
    }
}

impl State {
    pub(super) fn take_compute_tokens(
        &mut self,
        request: &Request,
        address: &Address,
    ) -> Result<(), Response> {
        let Some(Policy {
            name,
            resource,
            subscription,
        }) = policy_of(request, address)
        else {
            return Ok(());
        };
        // What doesn't exist has no bucket.
        let exists = address.group.is_none() || self.store.get(&request.path).is_some();
        if let Some(size) = resource.filter(|_| exists) {
            let taken = self.buckets.take(name, &request.path, size);
            taken.map_err(|wait| throttled(&format!("{name}Resource"), wait.as_secs() + 1))?;
        }
        let taken = self.buckets.take(name, "", subscription);
        taken
            .map_err(|wait| throttled(&format!("{name}SubscriptionMaximum"), wait.as_secs() + 1))?;
        Ok(())
    }
}

/// Compute has one code and one message for all its buckets. Only the details tell which is spent.
pub(super) fn throttled(bucket: &str, seconds: u64) -> Response {
    let group = json!({"operationGroup": bucket}).to_string();
    let error = json!({
        "code": "OperationNotAllowed",
        "message": "Too many requests have been received for this subscription.",
        "details": [{"code": "TooManyRequests", "target": bucket, "message": group}],
    });
    Response::json(429, &json!({"error": error}))
        .with_header(
            "x-ms-ratelimit-remaining-resource",
            format!("Microsoft.Compute/{bucket};0"),
        )
        .with_header("retry-after", seconds)
}
