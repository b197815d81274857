//! Evaluating CEL conditions that may be slow, away from the threads that serve requests.

use std::{
    collections::HashMap,
    num::NonZero,
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use retinue_config::Expression;
use retinue_mesh::lock;
use retinue_model::{Caller, Principal, Tenant};
use rustix::time::{ClockId, clock_gettime};
use serde_json::Value;
use tokio::sync::Semaphore;

/// Processor time and not time on the clock, so that a busy machine fails no condition that an idle
/// one would pass.
const TIME_LIMIT: Duration = Duration::from_millis(250);

/// So that one principal's long match does not hold the only thread.
const MIN_THREADS: usize = 4;

type Turns = tokio::sync::Mutex<()>;

pub(crate) struct Evaluator {
    threads: Arc<Semaphore>,
    /// By tenant and principal. Each evaluates one at a time, so that nobody's backlog keeps the
    /// others waiting.
    queues: Mutex<HashMap<(Tenant, Principal), Weak<Turns>>>,
}

impl Evaluator {
    pub fn new() -> Self {
        let half_the_cores = thread::available_parallelism()
            .map_or(1, NonZero::get)
            .div_ceil(2);
        Self {
            threads: Arc::new(Semaphore::new(half_the_cores.max(MIN_THREADS))),
            queues: Mutex::default(),
        }
    }

    /// `None` if it cannot be evaluated, or not within the limit.
    pub async fn evaluate(
        &self,
        expression: Expression,
        variables: Value,
        caller: &Caller,
    ) -> Option<Value> {
        let queue = self.queue_of(caller);
        let _turn = queue.lock().await;
        let thread = self.threads.clone().acquire_owned().await;
        let evaluate = move || {
            let _thread = thread;
            let deadline = thread_time() + TIME_LIMIT;
            expression.evaluate(&variables, || thread_time() > deadline)
        };
        tokio::task::spawn_blocking(evaluate).await.ok().flatten()
    }

    fn queue_of(&self, caller: &Caller) -> Arc<Turns> {
        let mut queues = lock(&self.queues);
        let key = (caller.tenant.clone(), caller.principal.clone());
        if let Some(queue) = queues.get(&key).and_then(Weak::upgrade) {
            return queue;
        }
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = Arc::default();
        queues.insert(key, Arc::downgrade(&queue));
        queue
    }
}

fn thread_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
