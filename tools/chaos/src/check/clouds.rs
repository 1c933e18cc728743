//! The rules for what the clouds hold at any moment.

use std::{cell::RefCell, collections::BTreeSet, net::Ipv4Addr, time::Duration};

use anyhow::Result;
use kubemoor_lab::ingress_addresses;
use kubemoor_sim::CallKind;
use serde_json::json;
use tokio::time::sleep;

use super::{View, objects::number, view::find};
use crate::{
    script::SOURCES,
    stage::Stage,
    truth::{EPOCH, Request, Truth},
    violation::Rule,
};

/// Shorter than a cloud's write takes, so that the state between two writes is seen.
const INTERVAL: Duration = Duration::from_millis(200);

/// How long after an edit a write that was planned before it may still land.
const LAG: Duration = Duration::from_secs(60);

/// A Service's serial, a source and a port that it has withdrawn, and that were then seen shut.
type Shut = BTreeSet<(usize, Ipv4Addr, u16)>;

/// Ends only when a rule is broken.
pub(crate) async fn guard(stage: &Stage, truth: &RefCell<Truth>, view: &View) -> Result<()> {
    let (mut shut, mut seen) = (Shut::new(), 0);
    loop {
        sleep(stage.pace.of(INTERVAL)).await;
        // A cloud changes as it answers a write, or the poll of one.
        let logs = stage.accounts.iter().map(|it| it.cloud.server().log());
        let answered = logs.map(|log| {
            log.count_where(|call| call.kind != CallKind::Read && call.status.is_some())
        });
        // A write whose reply is lost has no answer, so now and then look anyway.
        let answered: usize = answered.sum();
        if std::mem::replace(&mut seen, answered) == answered && fastrand::u8(..25) > 0 {
            continue;
        }
        let truth = truth.borrow();
        belongings(stage, &truth)?;
        for (serial, request) in truth.services.iter().enumerate() {
            if let Some(address) = address(view, serial, request) {
                is_held(stage, request, &address)?;
                is_no_wider(stage, serial, request, &address, &mut shut)?;
            }
        }
    }
}

pub(crate) fn belongings(stage: &Stage, truth: &Truth) -> Result<()> {
    for (account, left) in stage.accounts.iter().zip(&truth.belongings) {
        let found = account.cloud.belongings();
        let mut names = left.keys().chain(found.keys());
        if let Some(name) = names.find(|name| left.get(*name) != found.get(*name)) {
            let (was, is) = (json!(left.get(name)), json!(found.get(name)));
            return Err(Rule::OthersUntouched.broken(format!("{name} was {was}, and is {is}")));
        }
    }
    Ok(())
}

/// The address in the status of a Service that still wants it.
pub(super) fn address(view: &View, serial: usize, request: &Request) -> Option<String> {
    let services = view.services.borrow();
    let service = find(&services, serial)?;
    let is_current = !request.deleted && number(service, EPOCH) == Some(request.epoch);
    ingress_addresses(service).pop().filter(|_| is_current)
}

/// While a forwarding rule is made anew, a reservation is all that holds the address.
fn is_held(stage: &Stage, request: &Request, address: &str) -> Result<()> {
    let cloud = &stage.accounts[request.wish.cloud].cloud;
    let is_reserved = || {
        let resources = json!(cloud.balancer_resources()).to_string();
        resources.contains(&format!("\"{address}\""))
    };
    if cloud.serving(address).is_some() || is_reserved() {
        return Ok(());
    }
    let how = format!("nothing in the cloud holds {}'s {address}", request.name);
    Err(Rule::AddressKept.broken(how))
}

/// What was never asked for is never open. What was withdrawn stays shut once it is.
fn is_no_wider(
    stage: &Stage,
    serial: usize,
    request: &Request,
    address: &str,
    shut: &mut Shut,
) -> Result<()> {
    let cloud = &stage.accounts[request.wish.cloud].cloud;
    let earlier = request.withdrawn.keys().map(|(_, port)| port);
    let ports: BTreeSet<u16> = earlier.chain(&request.wish.ports).copied().collect();
    for (source, port) in ports.iter().flat_map(|p| SOURCES.map(|s| (s, *p))) {
        let (pair, withdrawn) = (
            (serial, source, port),
            request.withdrawn.get(&(source, port)),
        );
        let is_recent = withdrawn
            .is_some_and(|since| since.is_none_or(|since| since.elapsed() < stage.pace.of(LAG)));
        if request.wish.admits(source, port) || is_recent {
            shut.remove(&pair);
        } else if !cloud.admits(source, address, port) {
            shut.insert(pair);
        } else if withdrawn.is_none() || shut.contains(&pair) {
            let how = format!("{source} reaches {} at {address}:{port}", request.name);
            return Err(Rule::NoWiderAccess.broken(how));
        }
    }
    Ok(())
}
