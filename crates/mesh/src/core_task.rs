//! Background tasks that a process cannot do without.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use tokio::task::JoinHandle;

/// `EX_SOFTWARE`.
const PANICKED: i32 = 70;

/// Spawns a task whose panic ends the process. Without that, the process would go on passing its
/// probes while it does no work; dead, it is restarted and its tasks pass to others.
pub fn spawn_core<T: Send + 'static>(
    name: &'static str,
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    tokio::spawn(core(name, work))
}

/// The same for work that the caller spawns.
pub async fn core<T>(name: &'static str, work: impl Future<Output = T>) -> T {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|_| {
            tracing::error!("{name} has panicked, so this process ends");
            std::process::exit(PANICKED)
        })
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use super::*;

    const IN_CHILD: &str = "CORE_TASK_TEST_CHILD";

    #[tokio::test]
    async fn a_panic_ends_the_process() {
        if env::var_os(IN_CHILD).is_some() {
            spawn_core("a task", async { panic!("on purpose") })
                .await
                .ok();
            return;
        }
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child
            .arg("a_panic_ends_the_process")
            .env(IN_CHILD, "1")
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(PANICKED));
    }
}
