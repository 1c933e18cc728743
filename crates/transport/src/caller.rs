//! One account's calls: quota, pauses, the permit and retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use kubemoor_model::{CloudError, ErrorClass, Permit};
use reqwest::{Client, Request};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{CallMetrics, Quota, Reply, describe_failure, pauses::Pauses};

/// Far above the largest page of any listing.
const BODY_LIMIT: usize = 64 << 20;
/// A call that would have to wait for longer fails at once, so that whatever needs it can say why.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const RETRIES: usize = 3;

/// Whether a call changes anything.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    /// It doesn't, so it may be repeated freely.
    Read,
    /// It does, and is sent only while the permit holds.
    Write(&'a Permit),
}

/// What the [`Caller`] must know about a call.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// Its name in metrics and errors. One of a fixed set: never a resource's name.
    pub operation: &'a str,
    /// Whether it writes.
    pub access: Access<'a>,
    /// The buckets that it draws on.
    pub quotas: &'a [&'a Quota],
}

/// Sends the calls of one account.
pub struct Caller {
    client: Client,
    metrics: CallMetrics,
    pauses: Pauses,
}

impl Caller {
    /// A caller with pauses of its own.
    pub fn new(client: Client, metrics: CallMetrics) -> Self {
        Self {
            client,
            metrics,
            pauses: Pauses::default(),
        }
    }

    /// The client, to build requests with.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Sends a call, and again if it was throttled or failed in passing.
    ///
    /// `build` runs for each try, so that tokens and signatures are fresh. `judge` turns a reply
    /// that is a failure into an error. For a write it must say `OutcomeUnknown`, not `Transient`,
    /// unless the reply proves that nothing happened or the write is safe to repeat.
    pub async fn send<Built>(
        &self,
        call: Call<'_>,
        build: impl Fn() -> Built,
        judge: impl Fn(&Reply) -> Result<(), CloudError>,
    ) -> Result<Reply, CloudError>
    where
        Built: Future<Output = Result<Request, CloudError>>,
    {
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(250))
            .with_jitter()
            .with_max_times(RETRIES)
            .build();
        let deadline = Instant::now() + LONGEST_WAIT;
        loop {
            let request = self.take_turn(call, &build, deadline).await?;
            let path = request.url().path().to_owned();
            let error = match self.send_once(call, request, &judge).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            self.pauses.note(call.operation, &path, &error);
            if error.class == ErrorClass::Throttled {
                call.quotas.iter().for_each(|quota| quota.note_throttling());
                tracing::warn!(%error, "the cloud is throttling; calls of this kind wait");
            }
            match (error.class, delays.next()) {
                (ErrorClass::Throttled | ErrorClass::Transient, Some(delay)) => sleep(delay).await,
                _ => return Err(error),
            }
        }
    }

    /// Waits out the pauses and the quotas, then builds the request.
    async fn take_turn<Built>(
        &self,
        call: Call<'_>,
        build: &impl Fn() -> Built,
        deadline: Instant,
    ) -> Result<Request, CloudError>
    where
        Built: Future<Output = Result<Request, CloudError>>,
    {
        let mut pause = self.pauses.of(call.operation, None);
        loop {
            match pause {
                Some((end, error)) if end > deadline => return Err(error),
                Some((end, _)) => sleep_until(end).await,
                None => {}
            }
            for quota in call.quotas {
                quota.take().await;
            }
            // A sign-in that fails is the account's failure, though no call leaves.
            let request = (build().await).inspect_err(|it| self.metrics.outcomes.note(Some(it)))?;
            // Another worker may have been throttled meanwhile.
            pause = self.pauses.of(call.operation, Some(request.url().path()));
            if pause.is_none() {
                return Ok(request);
            }
        }
    }

    async fn send_once(
        &self,
        call: Call<'_>,
        request: Request,
        judge: &impl Fn(&Reply) -> Result<(), CloudError>,
    ) -> Result<Reply, CloudError> {
        let operation = call.operation;
        let unanswered = match call.access {
            Access::Read => ErrorClass::Transient,
            Access::Write(permit) if permit.holds() => ErrorClass::OutcomeUnknown,
            Access::Write(_) => {
                let message = format!("{operation} was not sent: this process no longer leads");
                return Err(CloudError::new(ErrorClass::Denied, message));
            }
        };
        let origin = request.url().origin().ascii_serialization();
        let failed =
            |class, cause| CloudError::new(class, format!("{operation} at {origin}: {cause}"));
        let started = Instant::now();
        let reply = match self.client.execute(request).await {
            Ok(response) => Reply::read(response, BODY_LIMIT)
                .await
                .map_err(|e| failed(unanswered, e.to_string())),
            Err(error) if error.is_connect() => {
                Err(failed(ErrorClass::Transient, describe_failure(error)))
            }
            Err(error) => {
                if error.is_timeout() {
                    tracing::warn!(operation, origin, "a call to the cloud got no answer");
                }
                Err(failed(unanswered, describe_failure(error)))
            }
        };
        let status = reply.as_ref().ok().map(|reply| reply.status.as_u16());
        let outcome = reply.and_then(|reply| match judge(&reply) {
            Ok(()) => Ok(reply),
            Err(error) => Err(CloudError {
                retry_after: error.retry_after.or(reply.retry_after()),
                ..error
            }),
        });
        tracing::debug!(operation, status, "cloud call");
        self.metrics
            .record(operation, started.elapsed(), status, outcome.as_ref().err());
        outcome
    }
}
