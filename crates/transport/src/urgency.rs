//! Letting the calls that shut sources out go ahead of those that only queue for a quota.

use std::{future::poll_fn, pin::pin, sync::Arc};

tokio::task_local! {
    static IS_URGENT: bool;
    static IS_ROUTINE: ();
}

/// Whether the caller runs inside [`urgent_while`], and has its reason.
pub fn is_urgent() -> bool {
    IS_URGENT.try_with(|it| *it).unwrap_or_default()
}

/// Runs `work`. Whenever `has_reason` says so, its calls are the first to get a quota's tokens.
pub async fn urgent_while<T>(has_reason: impl Fn() -> bool, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        IS_URGENT.sync_scope(is_urgent() || has_reason(), || work.as_mut().poll(context))
    })
    .await
}

/// Runs `work`, whose calls give way to any other that waits for the same quota.
pub async fn as_routine<T>(work: impl Future<Output = T>) -> T {
    IS_ROUTINE.scope((), work).await
}

pub(crate) fn is_routine() -> bool {
    IS_ROUTINE.try_with(|()| ()).is_ok() && !is_urgent()
}

/// The urgent calls that wait for one thing. Each holds a clone, so none is missed if it is dropped.
#[derive(Clone, Default)]
pub(crate) struct UrgentWaiters(Arc<()>);

impl UrgentWaiters {
    /// Counts the caller, if it is urgent, for as long as it keeps the result.
    pub(crate) fn join(&self) -> Option<Self> {
        is_urgent().then(|| self.clone())
    }

    pub(crate) fn any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
