//! A listener must not lead a Service's clients to a node port that it has given up.

use kubemoor_model::Action;

use super::{Draft, PlanInput, Stage, classic, network};

const REASON: &str = "the Service no longer has its node port";

/// The listeners go at once, whatever becomes of those that should replace them.
pub(super) fn close_listeners(input: PlanInput, draft: &mut Draft) {
    for stale in input
        .seen
        .listeners()
        .iter()
        .filter(|it| input.has_lost(it.node_port))
    {
        let mut listeners = input.seen.details.listeners.iter();
        let request =
            match listeners.find(|it| it.port == stale.port && stale.target_group.is_some()) {
                Some(listener) => network::listener_deletion(listener),
                None => classic::listener_deletion(input, [stale.port]),
            };
        let resource = network::listener_name(input, stale.port);
        draft
            .steps
            .retain(|step| step.action != Action::Delete || step.resource != resource);
        draft
            .delete(Stage::Narrow, resource, REASON)
            .send([request]);
    }
}
