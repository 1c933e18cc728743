//! Faults on demand.

use std::time::Duration;

use crate::{CallKind, Operation, Request, Response};

/// What a fault does to a call.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Gives this answer. The service never sees the call.
    Respond(Response),
    /// Serves the call late, even if the caller has given up by then.
    Delay(Duration),
    /// Keeps the connection open and never answers. The service never sees the call.
    Stall,
    /// Serves the call, but closes the connection halfway through the body.
    CutBody,
    /// Closes the connection with no answer. The service never sees the call.
    DropConnection,
    /// Serves the call, then closes the connection with no answer.
    LoseReply,
    /// Answers a listing without some of its items. Other calls are served as usual.
    Partial,
    /// Serves the call, and sends what this function makes of the answer.
    Rewrite(fn(&Request, Response) -> Response),
    /// Answers a listing as it was last answered, if that is no longer ago than this.
    Stale(Duration),
}

/// An effect, and the calls that meet it: unless narrowed, all of them until it is cleared.
///
/// `Fault::status(429).on_kind(CallKind::Write).times(2)`
#[derive(Clone, Debug)]
pub struct Fault {
    effect: Effect,
    operation: Option<String>,
    kind: Option<CallKind>,
    method: Option<String>,
    path: Option<String>,
    spared: usize,
    remaining: Option<usize>,
}

impl Fault {
    /// A fault with this effect.
    pub fn new(effect: Effect) -> Self {
        Self {
            effect,
            operation: None,
            kind: None,
            method: None,
            path: None,
            spared: 0,
            remaining: None,
        }
    }

    /// A fault that gives this answer.
    pub fn respond(response: Response) -> Self {
        Self::new(Effect::Respond(response))
    }

    /// A fault that answers with this status and no body.
    pub fn status(status: u16) -> Self {
        Self::respond(Response::empty(status))
    }

    /// Only calls of this operation.
    pub fn on_operation(mut self, name: &str) -> Self {
        self.operation = Some(name.to_owned());
        self
    }

    /// Only calls of this kind.
    pub fn on_kind(mut self, kind: CallKind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// Only calls with this method.
    pub fn on_method(mut self, method: &str) -> Self {
        self.method = Some(method.to_owned());
        self
    }

    /// Only calls whose path and query contain this text, in any letter case.
    pub fn on_path(mut self, part: &str) -> Self {
        self.path = Some(part.to_lowercase());
        self
    }

    /// Lets this many matching calls through first.
    pub fn after(mut self, calls: usize) -> Self {
        self.spared = calls;
        self
    }

    /// Ends after this many calls.
    pub fn times(mut self, calls: usize) -> Self {
        self.remaining = Some(calls);
        self
    }

    /// The effect on this call, if it meets the fault.
    pub(super) fn strike(&mut self, operation: &Operation, request: &Request) -> Option<Effect> {
        if self.remaining == Some(0) || !self.matches(operation, request) {
            return None;
        }
        if self.spared > 0 {
            self.spared -= 1;
            return None;
        }
        self.remaining = self.remaining.map(|calls| calls - 1);
        Some(self.effect.clone())
    }

    fn matches(&self, operation: &Operation, request: &Request) -> bool {
        let target = format!("{}?{}", request.path, request.query).to_lowercase();
        let (name, method) = (operation.name.as_str(), request.method.as_str());
        self.operation.as_ref().is_none_or(|wanted| wanted == name)
            && self.kind.is_none_or(|wanted| wanted == operation.kind)
            && self.method.as_ref().is_none_or(|wanted| wanted == method)
            && self.path.as_ref().is_none_or(|part| target.contains(part))
    }
}
