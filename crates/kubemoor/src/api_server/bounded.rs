//! Limits on the size and time of the API server's replies, which the library has none of.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::Uri;
use hyper::body::{Body, Bytes, Frame};
use tokio::time::{Instant, Sleep, sleep_until};
use tower::BoxError;

/// Lists come in pages of 200, and etcd takes objects of up to 1.5 MiB.
const REPLY_LIMIT: usize = 256 << 20;
const EVENT_LIMIT: usize = 16 << 20;

/// A body that fails once it is too long or too late or, for a watch, once a line is too long.
pub(super) struct Bounded {
    body: kube::client::Body,
    is_watch: bool,
    length: usize,
    deadline: Pin<Box<Sleep>>,
}

pub(super) fn is_watch(uri: &Uri) -> bool {
    let mut parameters = uri.query().unwrap_or_default().split('&');
    parameters.any(|parameter| parameter == "watch=true")
}

impl Bounded {
    pub(super) fn new(body: kube::client::Body, is_watch: bool, deadline: Instant) -> Self {
        Self {
            body,
            is_watch,
            length: 0,
            deadline: Box::pin(sleep_until(deadline)),
        }
    }

    fn count(&mut self, data: &[u8]) -> Result<(), BoxError> {
        self.length += data.len();
        let (what, limit) = match self.is_watch {
            true => ("an event", EVENT_LIMIT),
            false => ("a reply", REPLY_LIMIT),
        };
        if self.is_watch
            && let Some(unfinished) = data.iter().rev().position(|byte| *byte == b'\n')
        {
            self.length = unfinished;
        }
        if self.length > limit {
            let mebibytes = limit >> 20;
            let cause = format!("the API server sent {what} over the limit of {mebibytes} MiB");
            return Err(cause.into());
        }
        Ok(())
    }
}

impl Body for Bounded {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Poll::Ready(next) = Pin::new(&mut self.body).poll_frame(context) else {
            if self.is_watch {
                return Poll::Pending;
            }
            ready!(self.deadline.as_mut().poll(context));
            return Poll::Ready(Some(Err("the API server's reply stalled".into())));
        };
        Poll::Ready(next.map(|frame| {
            let frame = frame?;
            self.count(frame.data_ref().map_or(&[], |data| data))?;
            Ok(frame)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_watch_may_go_on_but_none_of_its_events() {
        let body = |uri: &str| {
            Bounded::new(
                Vec::new().into(),
                is_watch(&uri.parse().unwrap()),
                Instant::now(),
            )
        };
        let (mut list, mut watch) = (body("/nodes?limit=200"), body("/nodes?&watch=true&a=b"));
        let mut data = vec![b' '; 10 << 20];
        data.push(b'\n');
        assert!((0..30).all(|_| watch.count(&data).is_ok()));
        assert!((0..30).any(|_| list.count(&data).is_err()));
        data.pop();
        assert!(watch.count(&data).is_ok() && watch.count(&data).is_err());
    }
}
