//! A semaphore whose waiters take turns by tenant, principal and run.

use std::sync::{Arc, Mutex};

use retinue_mesh::lock;
use retinue_model::{FairQueue, RunContext};
use tokio::sync::oneshot;

pub(super) struct FairSemaphore(Arc<Mutex<State>>);

struct State {
    free: usize,
    waiting: FairQueue<oneshot::Sender<Place>>,
}

/// Dropping it passes it on. It is empty once that has been done.
pub(super) struct Place(Option<Arc<Mutex<State>>>);

impl FairSemaphore {
    pub fn new(places: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            free: places,
            waiting: FairQueue::default(),
        })))
    }

    pub async fn acquire(&self, run: &RunContext) -> Place {
        let place = {
            let mut state = lock(&self.0);
            if state.free > 0 {
                state.free -= 1;
                return Place(Some(self.0.clone()));
            }
            let (sender, place) = oneshot::channel();
            state.waiting.push(run, sender);
            place
        };
        place
            .await
            .expect("a waiter stays in line until it has a place")
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let Some(shared) = self.0.take() else { return };
        let mut state = lock(&shared);
        while let Some(waiter) = state.waiting.pop() {
            match waiter.send(Place(Some(shared.clone()))) {
                Ok(()) => return,
                // That waiter has gone.
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
        state.free += 1;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use retinue_model::{Caller, Principal, RunId, Tenant};

    use super::*;

    fn run_of(tenant: &str) -> RunContext {
        let caller = Caller {
            tenant: Tenant::new(tenant),
            principal: Principal::new("p"),
            roles: Vec::new(),
        };
        RunContext::new(RunId::new(tenant), caller, String::new())
    }

    #[test]
    fn a_place_goes_to_the_next_tenant_and_passes_over_those_who_left() {
        let semaphore = FairSemaphore::new(1);
        let big = run_of("big");
        let small = run_of("small");
        let place = semaphore.acquire(&big).now_or_never().unwrap();
        let [mut left, mut second, mut latecomer] =
            [&big, &big, &small].map(|run| Box::pin(semaphore.acquire(run)));
        for waiter in [&mut left, &mut second, &mut latecomer] {
            assert!(waiter.now_or_never().is_none());
        }
        drop(left);
        drop(place);
        assert!((&mut second).now_or_never().is_none());
        // It leaves without ever taking the place that it was given.
        drop(latecomer);
        assert!(second.now_or_never().is_some());
    }
}
