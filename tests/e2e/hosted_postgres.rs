//! PostgreSQL as it is hosted: behind a pooler, in a schema of one's own, with few rights.

use std::{fs, process::Command, sync::Arc};

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, rustls};
use url::Url;

use crate::support::*;

fn team(s: &mut Scenario) {
    s.agent("helper", json!({}), |_| say("ok"));
    let lead = steps([
        calls([task("helper", "x"), task("helper", "y")]),
        say("done"),
    ]);
    s.agent("lead", json!({ "subagents": ["helper"] }), lead);
}

/// Puts a PgBouncer with its default settings between the scenario and its database. In
/// transaction mode, all its clients share one session.
async fn pool(s: &mut Scenario, mode: &str) -> Program {
    let postgres = s.postgres.as_mut().unwrap();
    let mut url: Url = postgres.url.parse().unwrap();
    let file = s.folder.path().join("pgbouncer.ini");
    let pooler = Program::start(|port| {
        let settings = format!(
            "[databases]\n* = host={} port={} user={} password={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = {mode}\ndefault_pool_size = {}\n",
            url.host_str().unwrap(),
            url.port().unwrap_or(5432),
            url.username(),
            url.password().unwrap_or("none"),
            if mode == "session" { 30 } else { 1 },
        );
        fs::write(&file, settings).unwrap();
        let mut command = Command::new("pgbouncer");
        if rustix::process::geteuid().is_root() {
            command.args(["--user", "nobody"]);
        }
        command.arg(&file);
        command
    })
    .await;
    url.set_host(Some("127.0.0.1")).unwrap();
    url.set_port(Some(pooler.port)).unwrap();
    postgres.url = url.into();
    pooler
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn two_stores_work_through_a_pooler_and_leave_nothing_on_its_sessions() {
    for mode in ["session", "transaction"] {
        let mut s = Scenario::on_postgres().await;
        let direct = s.database();
        let _pooler = pool(&mut s, mode).await;
        team(&mut s);
        s.set_env("RETINUE_DATABASE_SCHEMA", "agents");
        // The lead's store has no worker, so it must tell the other of the tasks.
        for role in ["store", "approvals", "orchestrator", "gateway"] {
            s.add(role).await;
        }
        let first = s.take("store");
        s.add("store").await;
        s.add("worker").await;
        s.servers.push(first);
        s.chat("go").await.assert_answers("done");
        s.rpc(
            "SessionService/DeleteSession",
            json!({ "sessionId": s.session }),
        )
        .await;

        let options: sqlx::postgres::PgConnectOptions = s.database().parse().unwrap();
        let mut other = PgConnection::connect_with(&options.extra_float_digits(None))
            .await
            .unwrap();
        let left_behind = "
            SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()
            UNION ALL SELECT name FROM pg_settings WHERE source = 'session'
                AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone')
            UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
        assert_eq!(
            other.fetch_all(left_behind).await.unwrap().len(),
            0,
            "{mode}"
        );
        let polling = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() \
            AND query ~ '^SELECT id, payload .* id > [1-9]'";
        let mut observer = PgConnection::connect(&direct).await.unwrap();
        until("a store to have read a hint", async || {
            observer.fetch_optional(polling).await.unwrap()
        })
        .await;
        s.crash();
        s.postgres.as_mut().unwrap().url = direct;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_user_without_ddl_rights_serves_from_a_schema_that_another_migrated() {
    let mut s = Scenario::on_postgres().await;
    s.mesh = false;
    team(&mut s);
    s.set_env("RETINUE_DATABASE_SCHEMA", "agents");
    let owner = s.database();
    let mut admin = s.postgres.as_ref().unwrap().connect().await;
    let user = format!("retinue_test_{:x}", fastrand::u64(..));
    let mut run = async |sql: String| admin.execute(AssertSqlSafe(sql)).await.unwrap();
    run(format!("CREATE USER {user} PASSWORD 'few'")).await;
    let mut url: Url = owner.parse().unwrap();
    url.set_username(&user).unwrap();
    url.set_password(Some("few")).unwrap();
    let serve = [
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--database",
        url.as_str(),
    ];
    s.cli(&serve, "")
        .await
        .assert_one_line_error("run `retinue migrate`");

    assert_eq!(s.cli(&["migrate", "--database", &owner], "").await.code, 0);
    run(format!(
        "GRANT USAGE ON SCHEMA agents TO {user};
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA agents TO {user}"
    ))
    .await;
    s.postgres.as_mut().unwrap().url = url.into();
    let long = json!({ "sessionId": "s", "files": [inline("a.txt", "text")] });
    assert_eq!(s.run(&"word ".repeat(2000), long).await["text"], "done");
    let compressed = "SELECT count(*) FROM agents.log WHERE pg_column_compression(data) = 'lz4'";
    assert!(s.read_number(compressed).await > 0);
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "s" }))
        .await;
    assert_eq!(
        s.read_number("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'")
            .await,
        0
    );

    s.crash();
    run(format!("DROP OWNED BY {user}; DROP USER {user}")).await;
}

/// Takes TLS as PostgreSQL does, in front of a server that has none. Returns its port.
async fn secure(database: &Url, tls: rustls::ServerConfig) -> u16 {
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    let target = database.socket_addrs(|| Some(5432)).unwrap()[0];
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let acceptor = acceptor.clone();
            tokio::spawn(async move {
                near.read_exact(&mut [0; 8]).await?;
                near.write_all(b"S").await?;
                let mut near = acceptor.accept(near).await?;
                tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(target).await?)
                    .await
            });
        }
    });
    port
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_root_certificate_is_checked_as_libpq_checks_it() {
    let s = Scenario::on_postgres().await;
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["db".to_owned()]).unwrap());
    fs::write(s.folder.path().join("own.pem"), own.cert.pem()).unwrap();
    fs::write(s.folder.path().join("other.pem"), other.cert.pem()).unwrap();
    let key = own.signing_key.serialize_der().try_into().unwrap();
    let tls = rustls::ServerConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(vec![own.cert.der().clone()], key);
    let mut url: Url = s.database().parse().unwrap();
    let port = secure(&url, tls.unwrap()).await;
    url.set_host(Some("127.0.0.1")).unwrap();
    url.set_port(Some(port)).unwrap();
    for (query, connects) in [
        ("sslmode=require", true),
        ("sslmode=require&sslrootcert=own.pem", true),
        ("sslmode=require&sslrootcert=other.pem", false),
        ("sslmode=verify-full&sslrootcert=own.pem", false),
        ("sslmode=verify-full", false),
    ] {
        url.set_query(Some(query));
        let migrated = s.cli(&["migrate", "--database", url.as_str()], "").await;
        assert_eq!(migrated.code == 0, connects, "{query}: {migrated:?}");
        assert!(
            connects || migrated.stderr.contains("certificate"),
            "{migrated:?}"
        );
    }
}
