//! Permission to act under a task's lease.
//!
//! Once a lease has run out, another process may be doing the same work. So whatever sends a
//! request or starts a program takes a [`Permit`] first, after all of its waiting. The means of
//! sending are [`Gated`], so code that has no permit does not compile.

use std::sync::{Arc, Mutex};

use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::lock;

/// Proof that the lease stood a moment ago. Use it at once, for one attempt.
pub struct Permit(());

/// A client or a channel, which only a [`Permit`] gives the use of.
#[derive(Clone)]
pub struct Gated<T>(T);

impl Permit {
    /// For a request that no lease covers, such as a webhook. Clippy asks each use for its reason.
    pub fn without_lease() -> Self {
        Self(())
    }
}

impl<T> Gated<T> {
    /// Puts a means of sending behind the gate.
    pub fn new(sender: T) -> Self {
        Self(sender)
    }

    /// For one attempt, now.
    pub fn open(&self, _: Permit) -> &T {
        &self.0
    }

    /// Asks about its state, which takes no permit.
    pub fn is(&self, test: fn(&T) -> bool) -> bool {
        test(&self.0)
    }
}

/// The side of a lease that talks to the store. Dropping it ends the lease.
pub struct LeaseKeeper(Arc<Shared>);

/// One call's view of its task's lease.
#[derive(Clone)]
pub struct Lease {
    shared: Arc<Shared>,
    refused: CancellationToken,
}

struct Shared {
    state: Mutex<State>,
    /// Wakes the calls in the order in which they began to wait.
    changed: Notify,
    renewal_wanted: Notify,
}

#[derive(Clone, Copy)]
enum State {
    /// Permits are given until this time, if there is one.
    Open(Option<Instant>),
    Endless,
    Ended,
}

impl Shared {
    fn new(state: State) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(state),
            changed: Notify::new(),
            renewal_wanted: Notify::new(),
        })
    }
}

impl LeaseKeeper {
    /// `deadline` is how long the lease is already known to stand.
    pub fn new(deadline: Option<Instant>) -> Self {
        Self(Shared::new(State::Open(deadline)))
    }

    /// A view for one call.
    pub fn lease(&self) -> Lease {
        Lease {
            shared: self.0.clone(),
            refused: CancellationToken::new(),
        }
    }

    /// Gives permits until `deadline`.
    pub fn extend(&self, deadline: Instant) {
        self.set(State::Open(Some(deadline)));
    }

    /// Whether a permit would be given now.
    pub fn is_confirmed(&self) -> bool {
        matches!(*lock(&self.0.state), State::Open(deadline) if is_ahead(deadline))
    }

    /// Returns when a call has had to wait for a permit.
    pub async fn renewal_wanted(&self) {
        self.0.renewal_wanted.notified().await;
    }

    fn set(&self, state: State) {
        *lock(&self.0.state) = state;
        self.0.changed.notify_waiters();
    }
}

impl Drop for LeaseKeeper {
    fn drop(&mut self) {
        self.set(State::Ended);
    }
}

impl Lease {
    /// For work that no task waits for, and that is safe to do twice. Clippy asks each use for its
    /// reason.
    pub fn endless() -> Self {
        Self {
            shared: Shared::new(State::Endless),
            refused: CancellationToken::new(),
        }
    }

    /// Waits until the lease is known to stand. If it ends first, this never returns:
    /// [`Lease::run`] drops the call.
    pub async fn permit(&self) -> Permit {
        loop {
            let changed = self.shared.changed.notified();
            let state = *lock(&self.shared.state);
            match state {
                State::Open(deadline) if is_ahead(deadline) => return Permit(()),
                State::Endless => return Permit(()),
                State::Open(_) => self.shared.renewal_wanted.notify_one(),
                State::Ended => self.refused.cancel(),
            }
            changed.await;
        }
    }

    /// Runs a call to its end, or gives `None` once it is refused a permit. What it has already
    /// sent is not cut short.
    pub fn run<T>(&self, call: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        self.refused.run_until_cancelled(call)
    }
}

fn is_ahead(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() < deadline)
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, time::Duration};

    use futures::FutureExt;

    use super::*;

    fn later() -> Instant {
        Instant::now() + Duration::from_secs(3600)
    }

    #[test]
    fn a_lease_that_is_in_doubt_gives_a_permit_only_after_a_renewal() {
        let keeper = LeaseKeeper::new(None);
        let lease = keeper.lease();
        let mut permit = pin!(lease.permit());
        assert!(permit.as_mut().now_or_never().is_none());
        assert!(keeper.renewal_wanted().now_or_never().is_some());
        keeper.extend(later());
        assert!(permit.now_or_never().is_some());
    }

    #[tokio::test]
    async fn an_ended_lease_drops_only_the_calls_that_have_yet_to_start() {
        let keeper = LeaseKeeper::new(Some(later()));
        let started = keeper.lease();
        let waiting = keeper.lease();
        started.permit().await;
        drop(keeper);
        assert!(waiting.run(waiting.permit()).await.is_none());
        assert_eq!(started.run(async { "result" }).await, Some("result"));
    }
}
