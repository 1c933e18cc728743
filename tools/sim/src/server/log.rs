//! The record of every call that a server received.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use crate::{Request, lock};

/// What a call is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    /// Reads resources or metadata.
    Read,
    /// Changes a resource.
    Write,
    /// Gets a token, or discovers where to get one.
    SignIn,
    /// Asks how a long-running operation is doing.
    Poll,
}

/// A service's name for a request, such as `DescribeInstances`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// The name.
    pub name: String,
    /// What it is for.
    pub kind: CallKind,
}

impl Operation {
    /// Names an operation.
    pub fn new(kind: CallKind, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind,
        }
    }
}

/// One call, whether it was served, refused or met a fault.
#[derive(Clone, Debug)]
pub struct Call {
    /// The name of its operation.
    pub operation: String,
    /// What it was for.
    pub kind: CallKind,
    /// What was sent.
    pub request: Request,
    /// When it arrived.
    pub at: Instant,
    /// The status of the answer, once there is one.
    pub status: Option<u16>,
}

/// Calls in order of arrival.
#[derive(Debug, Default)]
pub struct CallLog(Mutex<Entries>);

#[derive(Debug, Default)]
struct Entries {
    /// Calls are numbered across resets, so that a late answer cannot land on a newer call.
    forgotten: usize,
    calls: Vec<Call>,
}

impl CallLog {
    /// Every call since the last reset.
    pub fn calls(&self) -> Vec<Call> {
        lock(&self.0).calls.clone()
    }

    /// How many calls were of this kind.
    pub fn count(&self, kind: CallKind) -> usize {
        self.count_where(|call| call.kind == kind)
    }

    /// How many calls were of this operation.
    pub fn count_of(&self, operation: &str) -> usize {
        self.count_where(|call| call.operation == operation)
    }

    /// How many calls pass a test.
    pub fn count_where(&self, test: impl Fn(&Call) -> bool) -> usize {
        lock(&self.0).calls.iter().filter(|call| test(call)).count()
    }

    /// The number of calls of each operation.
    pub fn summary(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for call in &lock(&self.0).calls {
            *counts.entry(call.operation.clone()).or_default() += 1;
        }
        counts
    }

    /// Forgets the calls so far.
    pub fn reset(&self) {
        let mut entries = lock(&self.0);
        entries.forgotten += entries.calls.len();
        entries.calls.clear();
    }

    pub(super) fn arrived(&self, operation: &Operation, request: &Request) -> usize {
        let mut entries = lock(&self.0);
        let number = entries.forgotten + entries.calls.len();
        entries.calls.push(Call {
            operation: operation.name.clone(),
            kind: operation.kind,
            request: request.clone(),
            at: Instant::now(),
            status: None,
        });
        number
    }

    pub(super) fn answered(&self, number: usize, status: u16) {
        let mut entries = lock(&self.0);
        let index = number.checked_sub(entries.forgotten);
        if let Some(call) = index.and_then(|index| entries.calls.get_mut(index)) {
            call.status = Some(status);
        }
    }
}
