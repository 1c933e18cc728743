//! Sends a write.

use kubemoor_model::{CloudError, Permit};
use serde_json::{Value, json};

use super::{
    resource::{Json, MemberKind},
    write::{Kind, Write},
};
use crate::arm::{Api, Arm, Target};

pub(super) async fn send(write: &Write, arm: &Arm, permit: &Permit) -> Result<(), CloudError> {
    let (operation, api) = match (write.kind, &write.body) {
        (Kind::PublicIp, None) => ("public_ip_addresses_delete", Api::Network),
        (Kind::PublicIp, _) => ("public_ip_addresses_create_or_update", Api::Network),
        (Kind::Balancer(_), None) => ("load_balancers_delete", Api::Network),
        (Kind::Balancer(_), _) => ("load_balancers_create_or_update", Api::Network),
        (Kind::Pool, _) => ("backend_address_pools_create_or_update", Api::Network),
        (Kind::SecurityGroup, _) => ("security_groups_create_or_update", Api::Network),
        (Kind::Member(MemberKind::Interface), _) => ("interfaces_create_or_update", Api::Network),
        (Kind::Member(MemberKind::Instance), _) => ("vmssvm_update", Api::ScaleSets),
        (Kind::Member(MemberKind::Model), _) => ("vmss_create_or_update", Api::ScaleSets),
    };
    let target = Target::new(operation, api, &write.id);
    let Some(whole) = &write.body else {
        return arm.delete(&target, &write.expected, permit).await;
    };
    // Compute keeps what a write leaves out, and a read hides secrets that it would then lose.
    let only = |properties: Value| json!({"location": whole["location"], "properties": properties});
    let mut body = match write.kind {
        Kind::Member(MemberKind::Instance) => only(json!({
            "hardwareProfile": whole.property("hardwareProfile"),
            "networkProfileConfiguration": whole.property("networkProfileConfiguration"),
        })),
        Kind::Member(MemberKind::Model) => only(json!({
            "virtualMachineProfile": {"networkProfile": whole.property("virtualMachineProfile")["networkProfile"]},
        })),
        _ => whole.clone(),
    };
    body.properties().retain(|_, value| !value.is_null());
    arm.put(&target, body.fields(), &write.expected, permit)
        .await
}
