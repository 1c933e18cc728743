//! Lets routine reads begin together, so that they can share the cloud's listings.

use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// A semaphore that hands its places out again many at a time. One at a time, each read would begin
/// alone as an earlier one ends.
pub(super) struct Waves {
    size: usize,
    free: Semaphore,
    /// The places that were given back, and are not free yet.
    returned: Mutex<usize>,
}

pub(super) struct Place<'a>(&'a Waves);

impl Waves {
    pub(super) fn new(size: usize) -> Self {
        Self {
            size,
            free: Semaphore::new(size),
            returned: Mutex::default(),
        }
    }

    /// Safe to cancel.
    pub(super) async fn join(&self) -> Option<Place<'_>> {
        self.free.acquire().await.ok()?.forget();
        Some(Place(self))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let (Waves { size, free, .. }, mut returned) = (self.0, self.0.returned.lock());
        *returned += 1;
        // A few reads that hang must not hold up the next wave.
        if *returned >= size - size / 4 || *returned + free.available_permits() == *size {
            free.add_permits(std::mem::take(&mut returned));
        }
    }
}
