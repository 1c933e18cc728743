//! One call's way from the wire, through the log and the faults, to the service and back.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Body, Bytes, Frame, Incoming};
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep};

use super::Transcript;
use crate::{CallKind, CallLog, Effect, Fault, Operation, Request, Response, Service, lock};

const REQUEST_LIMIT: usize = 16 << 20;

type Answer<'a> = Pin<Box<dyn Future<Output = Response> + Send + 'a>>;
/// A request's path, query and body.
type Asked = (String, String, Bytes);
type WireResponse = hyper::Response<Either<Full<Bytes>, CutBody>>;

/// [`Service`] in a form that can be a trait object.
pub(super) trait AnyService: Send + Sync {
    fn name(&self, request: &Request) -> Operation;
    fn answer(&self, request: Request) -> Answer<'_>;
    fn thinned(&self, request: &Request, whole: &Response) -> Option<Response>;
}

impl<S: Service> AnyService for S {
    fn name(&self, request: &Request) -> Operation {
        self.operation(request)
    }

    fn answer(&self, request: Request) -> Answer<'_> {
        Box::pin(self.handle(request))
    }

    fn thinned(&self, request: &Request, whole: &Response) -> Option<Response> {
        self.thin_out(request, whole)
    }
}

#[derive(Default)]
pub(super) struct Conditions {
    pub(super) faults: Vec<Fault>,
    pub(super) read_latency: Duration,
    pub(super) write_latency: Duration,
    /// The last answer to each read, once a test has asked to keep them.
    pub(super) answers: Option<HashMap<Asked, (Instant, Response)>>,
}

/// What all of a server's connections share.
pub(super) struct Exchange {
    pub(super) origin: String,
    pub(super) service: Arc<dyn AnyService>,
    pub(super) log: CallLog,
    pub(super) transcript: Option<Transcript>,
    pub(super) conditions: Mutex<Conditions>,
    /// Tells the connections that are open to go silent.
    pub(super) silence: watch::Sender<()>,
}

impl Exchange {
    /// Answers a call. An error makes hyper close the connection.
    pub(super) async fn call(
        self: Arc<Self>,
        wire: hyper::Request<Incoming>,
    ) -> Result<WireResponse> {
        let request = self.read(wire).await?;
        let operation = self.service.name(&request);
        let number = self.log.arrived(&operation, &request);
        let (effect, latency) = self.conditions_for(&operation, &request);
        if let Some(Effect::Respond(_) | Effect::Stall | Effect::DropConnection) = effect {
            self.transcribe(&request, None)?;
        }
        let cut = matches!(effect, Some(Effect::CutBody));
        let response = match effect {
            None | Some(Effect::CutBody) => {
                let response = self.serve(request.clone(), latency).await?;
                if operation.kind == CallKind::Read {
                    self.remember(request, &response);
                }
                response
            }
            Some(Effect::Partial) => {
                let whole = self.serve(request.clone(), latency).await?;
                let thinned = self.service.thinned(&request, &whole).unwrap_or(whole);
                self.transcribe(&request, Some(&thinned))?;
                thinned
            }
            Some(Effect::Stale(age)) => match self.earlier_listing(&request, age) {
                Some(earlier) => earlier,
                None => self.serve(request, latency).await?,
            },
            Some(Effect::Delay(delay)) => self.serve(request, latency + delay).await?,
            Some(Effect::Rewrite(edit)) => {
                edit(&request, self.serve(request.clone(), latency).await?)
            }
            Some(Effect::Respond(response)) => response,
            Some(Effect::Stall) => std::future::pending().await,
            Some(Effect::DropConnection) => bail!("connection dropped on purpose"),
            Some(Effect::LoseReply) => {
                self.serve(request, latency).await?;
                bail!("reply lost on purpose");
            }
        };
        self.log.answered(number, response.status);
        to_wire(response, cut)
    }

    async fn read(&self, wire: hyper::Request<Incoming>) -> Result<Request> {
        let (head, body) = wire.into_parts();
        let body = Limited::new(body, REQUEST_LIMIT).collect().await;
        Ok(Request {
            origin: self.origin.clone(),
            path: head.uri.path().to_owned(),
            query: head.uri.query().unwrap_or_default().to_owned(),
            method: head.method,
            headers: head.headers,
            body: body.map_err(|error| anyhow!(error))?.to_bytes(),
        })
    }

    fn conditions_for(
        &self,
        operation: &Operation,
        request: &Request,
    ) -> (Option<Effect>, Duration) {
        let mut conditions = lock(&self.conditions);
        let mut faults = conditions.faults.iter_mut();
        let effect = faults.find_map(|fault| fault.strike(operation, request));
        let latency = match operation.kind {
            CallKind::Read | CallKind::Poll => conditions.read_latency,
            CallKind::Write => conditions.write_latency,
            CallKind::SignIn => Duration::ZERO,
        };
        (effect, latency)
    }

    fn remember(&self, request: Request, response: &Response) {
        if let Some(answers) = &mut lock(&self.conditions).answers {
            let asked = (request.path, request.query, request.body);
            answers.insert(asked, (Instant::now(), response.clone()));
        }
    }

    fn earlier_listing(&self, request: &Request, age: Duration) -> Option<Response> {
        let asked = (
            request.path.clone(),
            request.query.clone(),
            request.body.clone(),
        );
        let (at, earlier) = lock(&self.conditions)
            .answers
            .as_ref()?
            .get(&asked)?
            .clone();
        let is_listing = self.service.thinned(request, &earlier).is_some();
        (is_listing && at.elapsed() <= age).then_some(earlier)
    }

    fn transcribe(&self, request: &Request, reply: Option<&Response>) -> Result<()> {
        match &self.transcript {
            Some(transcript) => transcript.add(&self.service.name(request), request, reply),
            None => Ok(()),
        }
    }

    /// Serves in a task of its own: a cloud does not abandon a write because its caller hung up.
    async fn serve(self: &Arc<Self>, request: Request, latency: Duration) -> Result<Response> {
        let exchange = Arc::clone(self);
        let work = tokio::spawn(async move {
            if !latency.is_zero() {
                sleep(latency).await;
            }
            let response = exchange.service.answer(request.clone()).await;
            exchange.transcribe(&request, Some(&response))?;
            Ok(response)
        });
        work.await?
    }
}

fn to_wire(response: Response, cut: bool) -> Result<WireResponse> {
    let mut wire = hyper::Response::builder().status(response.status);
    for (name, value) in response.headers {
        wire = wire.header(name, value);
    }
    if !cut {
        return Ok(wire.body(Either::Left(Full::new(response.body)))?);
    }
    let length = response.body.len();
    let body = CutBody {
        first_half: Some(response.body.slice(..length / 2)),
        flushed: Box::pin(sleep(Duration::from_millis(20))),
    };
    let wire = wire.header("content-length", length.max(1));
    Ok(wire.body(Either::Right(body))?)
}

/// Half a body, a pause in which hyper sends it, then an error.
pub(super) struct CutBody {
    first_half: Option<Bytes>,
    flushed: Pin<Box<Sleep>>,
}

impl Body for CutBody {
    type Data = Bytes;
    type Error = anyhow::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        if let Some(data) = self.first_half.take() {
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        ready!(self.flushed.as_mut().poll(context));
        Poll::Ready(Some(Err(anyhow!("body cut on purpose"))))
    }
}
