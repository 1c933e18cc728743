//! A watch's time limit and bookmarks, as kube-apiserver has them.

use std::time::Duration;

use futures::{Stream, StreamExt, channel::mpsc::UnboundedReceiver, stream};
use hyper::body::Bytes;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::store::{Event, line};

/// The least that kube-apiserver gives a watch that names no limit.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
const BOOKMARK_PERIOD: Duration = Duration::from_secs(60);
/// How long before the end of a watch its last bookmark is due.
const LAST_BOOKMARK: Duration = Duration::from_secs(2);

pub(super) struct Watch {
    events: UnboundedReceiver<Event>,
    /// The kind that bookmarks name, if the client asked for them.
    bookmarks: Option<&'static str>,
    /// The version of the last event that was sent.
    sent: Option<u64>,
    next_bookmark: Instant,
    end: Instant,
}

impl Watch {
    pub(super) fn new(
        events: UnboundedReceiver<Event>,
        timeout: Option<Duration>,
        bookmarks: Option<&'static str>,
    ) -> Self {
        let (now, timeout) = (Instant::now(), timeout.unwrap_or(DEFAULT_TIMEOUT));
        Self {
            events,
            bookmarks,
            sent: None,
            next_bookmark: now + BOOKMARK_PERIOD.min(timeout.saturating_sub(LAST_BOOKMARK)),
            end: now + timeout,
        }
    }

    pub(super) fn lines(self) -> impl Stream<Item = Bytes> {
        stream::unfold(self, |mut watch| async {
            Some((watch.next().await?, watch))
        })
    }

    async fn next(&mut self) -> Option<Bytes> {
        while Instant::now() < self.end {
            let due = self.next_bookmark.min(self.end);
            if let Ok(event) = timeout_at(due, self.events.next()).await {
                let (version, line) = event?;
                self.sent = Some(version);
                return Some(line);
            }
            let last = self.end - LAST_BOOKMARK;
            self.next_bookmark = if due < last {
                last.min(due + BOOKMARK_PERIOD)
            } else {
                self.end
            };
            // kube-apiserver sends no bookmark while nothing has changed since the watch began.
            if let (Some(kind), Some(version), true) = (self.bookmarks, self.sent, due < self.end) {
                let metadata = json!({"resourceVersion": version.to_string()});
                let object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata});
                return Some(line("BOOKMARK", &object));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use futures::channel::mpsc::unbounded;

    use super::*;

    /// The second of each line of a watch of 100 s, and then of its end.
    async fn seconds(changed: bool, bookmarks: Option<&'static str>) -> Vec<u64> {
        let ((sender, events), start) = (unbounded(), Instant::now());
        if changed {
            sender.unbounded_send((7, Bytes::new())).unwrap();
        }
        let lines = Watch::new(events, Some(Duration::from_secs(100)), bookmarks).lines();
        let mut seconds: Vec<_> = lines.map(|_| start.elapsed().as_secs()).collect().await;
        seconds.push(start.elapsed().as_secs());
        seconds
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_ends_on_time_and_has_bookmarks_only_after_a_change() {
        assert_eq!(seconds(true, Some("Node")).await, [0, 60, 98, 100]);
        assert_eq!(seconds(true, None).await, [0, 100]);
        assert_eq!(seconds(false, Some("Node")).await, [100]);
    }
}
