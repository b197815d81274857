//! A worker in a container, which is stopped as an orchestrator of containers would stop it.

use testcontainers::{GenericImage, ImageExt, core::Mount, runners::AsyncRunner};

use crate::support::*;

#[tokio::test]
#[ignore = "needs Docker and PostgreSQL"]
async fn a_worker_container_that_is_stopped_in_mid_task_loses_nothing() {
    let mut s = Scenario::on_postgres().await;
    let gate = Gate::default();
    s.tool("write", json!({}));
    s.agent(
        "a",
        json!({ "tools": ["write"] }),
        steps([calls([call("write", json!({}))]), gate.then(say("written"))]),
    );
    s.agent(
        "lead",
        json!({ "subagents": ["a"] }),
        steps([calls([task("a", "x")]), say("done")]),
    );
    s.start().await;
    drop(s.take("worker"));

    // Any image will do whose C library is as new as this machine's.
    let image = std::env::var("RETINUE_TEST_BASE_IMAGE").unwrap_or("debian:stable-slim".to_owned());
    let (name, tag) = image.rsplit_once(':').unwrap_or((&image, "latest"));
    let store = s.servers[0].url();
    let worker = GenericImage::new(name, tag)
        .with_entrypoint("/retinue")
        .with_cmd([
            "serve",
            "--role",
            "worker",
            "--listen",
            "127.0.0.1:0",
            "--lease",
            s.lease,
            "--store",
            &store,
            "-c",
            "/retinue.yaml",
        ])
        .with_mount(Mount::bind_mount(env!("CARGO_BIN_EXE_retinue"), "/retinue"))
        .with_copy_to("/retinue.yaml", s.config.to_string().into_bytes())
        .with_network("host")
        .start()
        .await
        .unwrap();

    let run = s.start_run("go").await;
    s.until_asked("a", 2).await;
    worker.stop_with_timeout(Some(0)).await.unwrap();
    gate.open();
    s.add("worker").await;
    assert_eq!(s.finished(&run).await["text"], "done");
    let steps: Vec<_> = s.asked("a").iter().map(|asked| asked.step).collect();
    assert_eq!((steps, s.hits("write").len()), (vec![0, 1, 1], 1));
    worker.rm().await.unwrap();
}
